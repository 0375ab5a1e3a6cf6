"""The pipeline file: its schema, its runner and the run folder."""

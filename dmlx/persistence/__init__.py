"""Model files and checkpoint files: their shared codec and archive, and the validation of a loaded model."""

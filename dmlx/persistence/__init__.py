"""The model file: its codec, its archive and the validation of what it holds."""

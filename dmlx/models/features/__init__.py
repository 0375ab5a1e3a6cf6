"""Raw columns as numbers, inside models and as transformers."""

"""Models that turn another model's scores into decisions: thresholds, calibrated probabilities and intervals."""

"""The bootstrap and its statistics."""

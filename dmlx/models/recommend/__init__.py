"""Collaborative filtering on (user, item, rating) rows, or on bare (user, item) events."""

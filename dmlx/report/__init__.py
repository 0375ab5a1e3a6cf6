"""The HTML report, and figures as text."""

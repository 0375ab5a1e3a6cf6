"""Local clusters, connections to running ones, submitted runs and the dashboard's page."""

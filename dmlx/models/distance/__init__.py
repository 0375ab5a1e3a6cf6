"""Models that go by the distance between rows: k-means and nearest neighbours."""

"""Learning to rank: pointwise, pairwise and listwise."""

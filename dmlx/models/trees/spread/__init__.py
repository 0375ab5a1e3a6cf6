"""Data-parallel forests, for a binned table that no worker can hold. They are the trees that one task would grow.

The rows stay in shards, which keep no state and can go to disk. The driver keeps the top of each tree.

- `top_trees` grows the upper levels with `levelwise`. A pass serves the open nodes of many trees. Each shard routes its
  rows to those nodes and returns sparse histograms (`histograms`). They are merged, and one task finds the splits.
- Once a node's rows fit one task, they are sent there, and the depth-first kernel finishes the subtree (`subtrees`).
  The driver then grafts the subtrees onto the top.

A tree takes about log₂(rows / rows per task) passes, which it shares with 31 others, and sends its drawn rows over the
network once. Each pass and each batch of subtrees is a graph that depends only on the shards, so a lost worker costs
little more than its shards.
"""

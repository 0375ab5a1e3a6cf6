"""The plan for a binned table that no worker can hold. It gives the same trees as growing each in one task.

The rows stay in shards, which keep no state and can go to disk. The client keeps the top of each tree, its `crown`.

- A pass serves open nodes of many trees. Each shard walks its rows to those nodes (`routing`) and answers with sparse
  histograms (`counting`). They are merged, and one task finds the splits (`searching`).
- A node whose rows fit one task is finished there by the local kernel (`subtrees`), in waves of bounded size. The
  client joins the subtrees to the crown (`grafting`).

A tree takes about log₂(rows / rows a task) passes, shared with 31 others, and sends its drawn rows over the network
once. Each pass and wave is a graph of its own that depends on the shards alone, so a lost worker costs little else.
"""

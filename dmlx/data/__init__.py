"""Tables: where rows come from, how they are cut into blocks, and what their columns hold."""

"""What to compute: each operation, written over the graph and in the tile language."""

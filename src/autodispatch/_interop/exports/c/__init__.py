"""Prints a model as C99, from the tile programs that its kernels are compiled from."""

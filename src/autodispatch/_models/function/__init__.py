"""Functions written in NumPy, and the objectives made of them."""

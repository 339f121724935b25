"""The mathematics of one row as a pure graph: traced from NumPy, differentiated, and lowered."""

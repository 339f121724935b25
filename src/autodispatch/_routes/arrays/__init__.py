"""The back end that runs a program as whole-array operations, on NumPy or CuPy."""

"""Prints programs as CUDA C."""

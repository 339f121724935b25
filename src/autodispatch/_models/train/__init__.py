"""Optimizers, and the loop that every `fit` runs."""

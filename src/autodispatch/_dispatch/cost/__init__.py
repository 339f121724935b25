"""Predicts a route's seconds, and learns to from timings."""

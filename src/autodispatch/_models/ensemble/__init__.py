"""Chains of one structure, packed so that they share every call."""

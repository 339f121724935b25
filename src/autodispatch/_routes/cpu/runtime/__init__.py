"""Compiling, caching, loading and calling native code."""

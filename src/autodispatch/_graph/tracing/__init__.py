"""Runs a function of NumPy arrays on stand-ins that build its graph."""

# Importing these fills the table that a traced array looks NumPy's functions up in.
from autodispatch._graph.tracing import algebra, elementwise, reductions, shaping

__all__ = ["algebra", "elementwise", "reductions", "shaping"]

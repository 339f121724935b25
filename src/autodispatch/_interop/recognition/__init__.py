"""Sees whether a graph is a chain, however its activations and scalings are spelt.

`reading` rewrites each node as one of `sums`, which `algebra` simplifies by its `identities`, and
`lowering` says when a sum is a chain.
"""

"""Writes LLVM IR. It is imported only when something is not in the cache of kernels.

`kernel` is the way in for a program, and `launcher` for the code that all kernels share.
"""

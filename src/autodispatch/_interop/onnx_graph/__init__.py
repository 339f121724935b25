"""Reads an ONNX graph by what its operators mean.

`interpreter` runs the graph on a `Flow`, a tensor that stands for any input. `layout`, `pointwise`
and `products` say what each operator does to one, `algebra` simplifies the formula that it carries,
and `lowering` says when that formula is a chain.
"""

"""Reads an ONNX graph by what its operators mean.

`interpreter` runs a `source`'s nodes on the tensors of `batched`, and so traces them. `layout`,
`pointwise`, `products` and `recurrent` say what each operator does.
"""

"""Models and optimizers as safetensors files. docs/file-format.md gives the format.

Each kind of object has a `describe` and a `read`, which `objects.KINDS` pairs with its name.
"""

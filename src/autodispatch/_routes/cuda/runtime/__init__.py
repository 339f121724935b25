"""All that touches CuPy or a device."""

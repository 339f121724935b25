"""How `cupy-fused` is laid out and what it will cost, known with no device."""

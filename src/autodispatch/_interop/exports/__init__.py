"""Models as other libraries take them: C, ONNX files, Numba functions and PyTorch modules."""

"""Models as other libraries take them: ONNX files, Numba functions and PyTorch modules."""

"""The optional `onnx` package, or how to get it."""

try:
    import onnx
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped,unused-ignore]
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "ONNX support needs the onnx package; run `pip install onnx`", name=error.name
    ) from error

__all__ = ["DecodeError", "onnx"]

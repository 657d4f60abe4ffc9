"""Controllers and policies as ONNX files and as C."""

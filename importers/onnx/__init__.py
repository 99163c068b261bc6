"""ONNX files as QNN nodes, as ONNX Runtime's QNN provider would build them, and back."""

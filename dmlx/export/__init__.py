"""Fitted models as ONNX graphs that take the raw columns."""

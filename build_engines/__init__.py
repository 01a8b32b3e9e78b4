"""ONNX to FP16 to TensorRT engines."""

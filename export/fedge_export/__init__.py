"""From torch to ONNX: the plan compiler and the inference export."""

"""The parts of gangway.onnx."""

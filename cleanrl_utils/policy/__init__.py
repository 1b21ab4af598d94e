"""A trained agent outside its script: converted to ONNX, or recorded as a data set."""

"""A trained agent outside its script: loaded as a function, or converted to ONNX."""

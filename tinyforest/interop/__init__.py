"""Import of scikit-learn and Spark forests, and export to ONNX."""

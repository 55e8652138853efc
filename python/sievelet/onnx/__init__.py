"""The importer behind `sievelet.from_onnx`."""

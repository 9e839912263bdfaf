"""The importer of ONNX files. Only `reading` needs the packages of the extra `onnx`."""

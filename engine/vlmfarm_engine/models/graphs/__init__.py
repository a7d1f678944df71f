"""OpenVINO graphs of any family: their files, their weight matrices, and compiling them."""

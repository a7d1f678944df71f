"""Models as things that can be run: the families, the float model in PyTorch, and graphs in OpenVINO."""

"""The float model in PyTorch, run one layer at a time on memory-mapped weights."""

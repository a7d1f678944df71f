"""The mathematics of our solver, on plain tensors. docs/solver.md explains the method."""

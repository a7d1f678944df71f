"""The verify stage: prove, on the saved files, that a bundle works."""

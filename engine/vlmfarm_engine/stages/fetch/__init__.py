"""The fetch stage: from the names in a request to a folder with the model."""

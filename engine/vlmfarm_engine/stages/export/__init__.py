"""The export stage: a checkpoint to float OpenVINO graphs, and all but the language model to int8."""

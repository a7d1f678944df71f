"""The calibrate stage: samples become prompts, and the float model answers them."""

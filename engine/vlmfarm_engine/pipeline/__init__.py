"""What the engine can be asked to do. `job.py` has the stages in order."""

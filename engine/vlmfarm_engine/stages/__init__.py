"""The steps of a job. Each is a function from named inputs to a named result, in its folder's `stage.py`."""

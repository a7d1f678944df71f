"""Tables, job state changes, the object store and model sources."""

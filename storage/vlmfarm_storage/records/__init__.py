"""Reads and changes of the database. A job's status changes only in `jobs`, `attempts` and `transitions`."""

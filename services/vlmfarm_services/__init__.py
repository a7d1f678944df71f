"""What the API and the workers both use: the connections, the Celery app, estimates and background work."""

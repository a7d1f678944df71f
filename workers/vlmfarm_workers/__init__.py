"""The Celery app, leases, the reconciler and delivery to registries."""

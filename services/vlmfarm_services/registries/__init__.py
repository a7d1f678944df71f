"""Tells webhooks and MLflow how jobs ended, and turns new MLflow versions into jobs."""

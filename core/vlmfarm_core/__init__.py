"""What every part shares: the job spec, the manifest, errors and settings."""

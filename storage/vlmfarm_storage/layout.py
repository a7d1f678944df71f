"""Where things are in the store."""

BUNDLES = "bundles"
PROGRESS = "progress"
UPLOADS = "datasets"
STORE_ID = "store-id"


def bundle_prefix(job_id: str, attempt: int) -> str:
    return f"{BUNDLES}/{job_id}-{attempt}"


def progress_prefix(job_id: str) -> str:
    """The finished layers of a job that has not ended."""
    return f"{PROGRESS}/{job_id}"

"""What the engine is handed: a spec, and the places that it may use."""

from pathlib import Path

from pydantic import Field

from vlmfarm_core.progress import Stage
from vlmfarm_core.spec import CompressionSpec, Strict


class EngineRequest(Strict):
    spec: CompressionSpec
    out_dir: Path
    """Written only when every check passes."""
    scratch_dir: Path
    """The run makes a folder of its own here, and removes it."""
    cache_dir: Path
    cache_limit: int
    """Bytes."""
    job_id: str | None = None
    """Marks the cache entries that a farm's job uses, so that they can go when it is deleted."""
    progress_url: str | None = None
    """A folder or s3:// prefix for finished layers, so that another worker can go on. By default the cache has them."""
    uploads_url: str | None = None
    """The folder or s3:// prefix that holds uploaded sample sets."""
    source_roots: list[str] | None = None
    """The folders and s3:// prefixes that the job may read, less any after `!`. None allows all."""
    time_factors: dict[Stage, float] = Field(default_factory=dict)
    """What the farm multiplies each stage's expected time by, from its own recorded timings."""

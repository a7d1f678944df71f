"""The publish stage."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

from vlmfarm_core.manifest import Manifest
from vlmfarm_core.progress import Stage
from vlmfarm_engine.samples.sample import Picture
from vlmfarm_engine.stages.publish.delivery import THUMBNAILS, listed_file, write_manifest
from vlmfarm_engine.stages.publish.report import thumbnail, write_report


def publish(
    bundle: Path, manifest: Manifest, pictures: Sequence[Sequence[Picture]], timings: Callable[[], dict[Stage, float]]
) -> Manifest:
    """Writes the report, the model card and, last, the manifest with every file listed.

    `pictures` are those of `manifest.examples`. `timings` is asked at the end, so that they include this stage.
    """
    thumbnails = [list(map(thumbnail, own)) for own in pictures]
    write_report(bundle, manifest, thumbnails)
    paths = (path.relative_to(bundle).as_posix() for path in sorted(bundle.rglob("*")) if path.is_file())
    manifest = manifest.model_copy(
        update={"files": [listed_file(bundle, path) for path in paths], "timings": timings()}
    )
    write_manifest(bundle, manifest)
    (bundle / THUMBNAILS).write_text(json.dumps(thumbnails))
    return manifest

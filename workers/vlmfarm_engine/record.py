"""Writes a verified bundle's report and manifest."""

import json
from pathlib import Path

from vlmfarm_core.manifest import Calibration, Manifest, Source
from vlmfarm_core.spec import Quantization
from vlmfarm_engine.hardware import cpu_name
from vlmfarm_engine.output import THUMBNAILS, listed_file, write_manifest
from vlmfarm_engine.repair import Rounds
from vlmfarm_engine.report import thumbnail, write_report
from vlmfarm_engine.tracker import Tracker
from vlmfarm_engine.verify import Findings
from vlmfarm_engine.version import engine_version, library_versions


def write_record(
    bundle: Path,
    source: Source,
    recipe: Quantization,
    max_pixels: int | None,
    calibration: Calibration | None,
    rounds: Rounds,
    findings: Findings,
    tracker: Tracker,
) -> None:
    assert findings.quality, "checks that passed have measured it"
    manifest = Manifest(
        source=source,
        recipe=recipe,
        max_pixels=max_pixels,
        calibration=calibration,
        quality=findings.quality,
        layers=rounds.layers,
        checks=findings.checks,
        repairs=rounds.repairs,
        runtimes=findings.runtimes,
        examples=findings.examples,
        notices=tracker.notices,
        timings=tracker.timings(),
        versions={"engine": engine_version()[:16], **library_versions()},
        cpu=cpu_name(),
        files=[],
    )
    thumbnails = [list(map(thumbnail, pictures)) for pictures in findings.pictures]
    write_report(bundle, manifest, thumbnails)
    files = (path.relative_to(bundle).as_posix() for path in sorted(bundle.rglob("*")) if path.is_file())
    manifest.files = [listed_file(bundle, path) for path in files]
    manifest.timings = tracker.timings()
    write_manifest(bundle, manifest)
    (bundle / THUMBNAILS).write_text(json.dumps(thumbnails))

"""Writes a verified bundle's report and manifest."""

import hashlib
from pathlib import Path

from vlmfarm_core.manifest import MANIFEST_NAME, BundleFile, Calibration, Manifest, Source
from vlmfarm_core.spec import Quantization
from vlmfarm_engine.hardware import cpu_name
from vlmfarm_engine.repair import Rounds
from vlmfarm_engine.report import write_report
from vlmfarm_engine.tracker import Tracker
from vlmfarm_engine.verify import Findings
from vlmfarm_engine.version import engine_version, library_versions


def write_record(
    bundle: Path,
    source: Source,
    recipe: Quantization,
    calibration: Calibration | None,
    rounds: Rounds,
    findings: Findings,
    tracker: Tracker,
) -> None:
    assert findings.quality, "checks that passed have measured it"
    manifest = Manifest(
        source=source,
        recipe=recipe,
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
    write_report(bundle, manifest, findings.pictures)
    manifest.files = [_listed(bundle, path) for path in sorted(bundle.rglob("*")) if path.is_file()]
    manifest.timings = tracker.timings()
    (bundle / MANIFEST_NAME).write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")


def _listed(bundle: Path, path: Path) -> BundleFile:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return BundleFile(path=path.relative_to(bundle).as_posix(), size=path.stat().st_size, sha256=digest)

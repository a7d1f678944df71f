"""Puts a finished bundle where the user asked for it."""

import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.files import FOLDER_LOCK, PULL_STAGING, file_sha256, locked
from vlmfarm_core.manifest import MANIFEST_NAME, BundleFile, Manifest, Names

THUMBNAILS = "thumbnails.json"
"""Beside a cached bundle's files, and no part of it: with these its report can be written under other names."""
_OURS = ".vlmfarm"
_STAGING = f"{_OURS}-staging"


def listed_file(bundle: Path, path: str) -> BundleFile:
    return BundleFile(path=path, size=(bundle / path).stat().st_size, sha256=file_sha256(bundle / path))


def write_manifest(bundle: Path, manifest: Manifest) -> None:
    (bundle / MANIFEST_NAME).write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")


def check_out_dir(out_dir: Path) -> None:
    """What a killed run left in it does not count."""
    if out_dir.exists() and (not out_dir.is_dir() or not set(_contents(out_dir)) <= set(_half_delivered(out_dir))):
        raise VlmfarmError(ErrorCode.INVALID_REQUEST, f"{out_dir} already holds something. Name a new or empty folder.")
    nearest = next(folder for folder in (out_dir, *out_dir.parents) if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise VlmfarmError(ErrorCode.INVALID_REQUEST, f"Cannot write {out_dir}: {nearest} is not a writable folder.")


def deliver_bundle(cached: Path, out_dir: Path, names: Names) -> Manifest:
    """A new folder appears whole. One that exists may be a mount point, so it is filled, the manifest last."""
    if out_dir.exists():
        with locked(out_dir / FOLDER_LOCK):
            check_out_dir(out_dir)
            _clear(out_dir)
            manifest = _stage(cached, staging := out_dir / _STAGING, names)
            for path in sorted(staging.iterdir(), key=lambda path: path.name == MANIFEST_NAME):
                path.rename(out_dir / path.name)
            staging.rmdir()
        return manifest
    staging = out_dir.with_name(f"{_STAGING}-{out_dir.name[:50]}")
    with locked(staging.with_name(f"{staging.name}.lock")):
        check_out_dir(out_dir)
        shutil.rmtree(staging, ignore_errors=True)
        manifest = _stage(cached, staging, names)
        staging.rename(out_dir)
    return manifest


def _stage(cached: Path, staging: Path, names: Names) -> Manifest:
    made = Manifest.model_validate_json((cached / MANIFEST_NAME).read_bytes())
    try:
        shutil.copytree(cached, staging, ignore=lambda *_: [THUMBNAILS, MANIFEST_NAME], copy_function=shutil.copyfile)
        if damaged := next((file for file in made.files if listed_file(staging, file.path) != file), None):
            message = f"{damaged.path} was damaged on its way to {staging.parent}. Check the disk, and run again."
            raise VlmfarmError(ErrorCode.STORAGE_UNAVAILABLE, message)
        if (manifest := made.renamed(names)) != made:
            _write_report_again(staging, manifest, json.loads((cached / THUMBNAILS).read_bytes()))
        write_manifest(staging, manifest)
    except BaseException:
        shutil.rmtree(staging, ignore_errors=True)
        raise
    return manifest


def _write_report_again(bundle: Path, manifest: Manifest, thumbnails: list[list[str]]) -> None:
    # Imported here, since a repeated request seldom needs Jinja.
    from vlmfarm_engine.stages.publish.report import MODEL_CARD, REPORT, write_report

    write_report(bundle, manifest, thumbnails)
    manifest.files = [listed_file(bundle, f.path) if f.path in (MODEL_CARD, REPORT) else f for f in manifest.files]


def _contents(folder: Path) -> Iterator[Path]:
    for path in folder.iterdir():
        if not path.name.startswith(_OURS) and path.name != "lost+found":
            yield path


def _half_delivered(out_dir: Path) -> Iterator[Path]:
    """What a killed run had moved out of its staging folder, if nobody has changed it since."""
    for staging in out_dir.glob(f"{_OURS}-*/"):
        if staging.name == PULL_STAGING:
            continue
        try:
            record = staging / MANIFEST_NAME if any(staging.iterdir()) else out_dir / MANIFEST_NAME
            listed = {out_dir / f.path: f.sha256 for f in Manifest.model_validate_json(record.read_bytes()).files}
        except FileNotFoundError, ValueError:  # It was killed before it moved anything.
            continue
        for path in _contents(out_dir):
            files = [file for file in (path, *path.rglob("*")) if not file.is_dir() and file != record]
            if all(file in listed and file_sha256(file) == listed[file] for file in files):
                yield path


def _clear(out_dir: Path) -> None:
    """The staging folders go last, since they say whose the rest is."""
    contents = sorted(_contents(out_dir), key=lambda path: path.name == MANIFEST_NAME)
    for path in [*contents, *out_dir.glob(f"{_OURS}-*/")]:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()

"""Puts a finished bundle where the user asked for it."""

import os
import shutil
import uuid
from pathlib import Path

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.manifest import MANIFEST_NAME


def check_out_dir(out_dir: Path) -> None:
    if out_dir.exists() and (not out_dir.is_dir() or any(out_dir.iterdir())):
        raise VlmfarmError(ErrorCode.INVALID_REQUEST, f"{out_dir} already holds something. Name a new or empty folder.")
    nearest = next(folder for folder in (out_dir, *out_dir.parents) if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise VlmfarmError(ErrorCode.INVALID_REQUEST, f"Cannot write {out_dir}: {nearest} is not a writable folder.")


def copy_bundle(bundle: Path, out_dir: Path) -> None:
    """A new folder appears whole. One that exists may be a mount point, so it is filled, the manifest last."""
    check_out_dir(out_dir)
    exists = out_dir.exists()
    staging = (out_dir if exists else out_dir.parent) / f".vlmfarm-{uuid.uuid4().hex}"
    try:
        shutil.copytree(bundle, staging, copy_function=shutil.copyfile)
        if exists:
            for path in sorted(staging.iterdir(), key=lambda path: path.name == MANIFEST_NAME):
                path.rename(out_dir / path.name)
        else:
            staging.rename(out_dir)
    finally:
        shutil.rmtree(staging, ignore_errors=True)

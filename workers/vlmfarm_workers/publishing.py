"""Copies a finished bundle to the store, the manifest last, and checks one that is there."""

import hashlib
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import compress
from pathlib import Path

from vlmfarm_core.errors import ErrorCode, VlmfarmError, is_outage
from vlmfarm_core.files import file_sha256
from vlmfarm_core.manifest import MANIFEST_NAME, BundleFile, Manifest, stored_files
from vlmfarm_storage.objects import ObjectStore

_FILES_AT_ONCE = 4
_MOST_OUTAGES = 10


def upload_bundle(bundle: Path, store: ObjectStore, prefix: str, patience: float, proceed: Callable[[], None]) -> str:
    """Gives the manifest as it was stored. Waits out each outage of the store that is shorter than `patience`."""
    started = time.monotonic()
    manifest = _read_whole_bundle(bundle)

    def upload(file: BundleFile) -> bool:
        return _through_outages(partial(store.put_file, f"{prefix}/{file.path}", bundle / file.path), patience, proceed)

    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        interrupted = list(pool.map(upload, manifest.files))
    if any(interrupted):
        _through_outages(lambda _: store.abort_uploads(prefix), patience, proceed)

    manifest.timings["publish"] = round(time.monotonic() - started, 3)
    text = manifest.model_dump_json(indent=2) + "\n"
    _through_outages(lambda _: store.put_bytes(f"{prefix}/{MANIFEST_NAME}", text.encode()), patience, proceed)
    return text


def _through_outages(write: Callable[[Callable[[], None]], None], patience: float, proceed: Callable[[], None]) -> bool:
    """Whether there was an outage. A try that moved bytes shows that the one before it had ended."""
    outages, since, steps = 0, 0.0, 0

    def step() -> None:
        nonlocal steps
        steps += 1
        proceed()

    while True:
        proceed()
        steps = 0
        try:
            write(step)
            return outages > 0
        except VlmfarmError as error:
            # A store makes one step before it sends anything. One that takes the bytes and never the file has a limit.
            if outages == 0 or (steps > 1 and outages < _MOST_OUTAGES):
                outages, since = outages + 1, time.monotonic()
            if not is_outage(error) or time.monotonic() - since > patience:
                raise
        time.sleep(1)


def damaged_files(store: ObjectStore, prefix: str, manifest_text: str, proceed: Callable[[], None]) -> list[BundleFile]:
    """Those of a published bundle that are missing or fail their checksum. It reads them all."""

    def is_damaged(file: BundleFile) -> bool:
        digest = hashlib.sha256()
        try:
            for chunk in store.stream(f"{prefix}/{file.path}"):
                proceed()
                digest.update(chunk)
        except FileNotFoundError:
            return True
        return digest.hexdigest() != file.sha256

    files = stored_files(manifest_text)
    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        return list(compress(files, pool.map(is_damaged, files)))


def restore_files(
    store: ObjectStore, prefix: str, manifest_text: str, damaged: list[BundleFile], bundle: Path
) -> list[BundleFile]:
    """Mends a published bundle from a new one of the same request. Gives the files that differ in the new one."""
    alike = Manifest.model_validate_json((bundle / MANIFEST_NAME).read_bytes()).files
    for file in damaged:
        if file.path == MANIFEST_NAME:
            store.put_bytes(f"{prefix}/{MANIFEST_NAME}", manifest_text.encode())
        elif file in alike:
            store.put_file(f"{prefix}/{file.path}", bundle / file.path)
    return [file for file in damaged if file.path != MANIFEST_NAME and file not in alike]


def _read_whole_bundle(bundle: Path) -> Manifest:
    try:
        manifest = Manifest.model_validate_json((bundle / MANIFEST_NAME).read_bytes())
        for file in manifest.files:
            if (size := (bundle / file.path).stat().st_size) != file.size:
                raise ValueError(f"{file.path} has {size} bytes, not {file.size}")
            if file_sha256(bundle / file.path) != file.sha256:
                raise ValueError(f"{file.path} fails its checksum")
    except (OSError, ValueError) as error:
        raise VlmfarmError(ErrorCode.INVALID_BUNDLE, f"The engine left no whole bundle: {error}") from error
    return manifest

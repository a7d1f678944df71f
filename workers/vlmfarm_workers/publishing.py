"""Copies a finished bundle to the store, the manifest last, and checks one that is there."""

import hashlib
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import compress
from pathlib import Path

from tenacity import Retrying, retry_if_exception, wait_fixed

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.files import file_sha256
from vlmfarm_core.manifest import MANIFEST_NAME, BundleFile, Manifest, stored_files
from vlmfarm_storage.objects import ObjectStore

_FILES_AT_ONCE = 4


def is_outage(error: BaseException) -> bool:
    return isinstance(error, VlmfarmError) and error.code == ErrorCode.STORAGE_UNAVAILABLE


def upload_bundle(bundle: Path, store: ObjectStore, prefix: str, patience: float, proceed: Callable[[], None]) -> str:
    """Gives the manifest as it was stored. Waits out a store that is away for less than `patience` seconds."""
    started = time.monotonic()
    manifest = _read_whole_bundle(bundle)
    first_failure: list[float] = []

    def out_of_patience(_: object) -> bool:
        first_failure[:] = first_failure or [time.monotonic()]
        return time.monotonic() - first_failure[0] > patience

    retrying = Retrying(retry=retry_if_exception(is_outage), stop=out_of_patience, wait=wait_fixed(1), reraise=True)

    def upload(path: str) -> None:
        retrying(store.put_file, f"{prefix}/{path}", bundle / path, proceed)

    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        list(pool.map(upload, [file.path for file in manifest.files]))
    if first_failure:
        retrying(store.abort_uploads, prefix)

    manifest.timings["publish"] = round(time.monotonic() - started, 3)
    text = manifest.model_dump_json(indent=2) + "\n"
    proceed()
    retrying(store.put_bytes, f"{prefix}/{MANIFEST_NAME}", text.encode())
    return text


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

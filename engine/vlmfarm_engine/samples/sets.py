"""Opens a user's sample set, wherever it is, and gives its samples in order."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.request import EngineRequest
from vlmfarm_core.spec import MAX_ARCHIVE_BYTES
from vlmfarm_engine.samples.folder import SampleFolder
from vlmfarm_engine.samples.layout import find_tables
from vlmfarm_engine.samples.sample import Sample
from vlmfarm_engine.samples.spread import SpreadRows
from vlmfarm_engine.samples.tables import TABLE_SUFFIXES
from vlmfarm_engine.system.cache import Cache
from vlmfarm_engine.system.pinned_files import PinnedFiles, local_copy
from vlmfarm_storage.objects import open_store
from vlmfarm_storage.sources import FileSource, check_dataset, open_source
from vlmfarm_storage.sources.access import UPLOAD_ID
from vlmfarm_storage.sources.archive import not_uploaded, too_large, unpack_archive, upload_id
from vlmfarm_storage.sources.folder import FolderSource
from vlmfarm_storage.sources.roots import Roots

_TEXTVQA = "lmms-lab/textvqa"
# More rows are kept than are wanted, since those whose picture is taken already are passed over.
_CANDIDATES_A_SAMPLE, _LEAST_CANDIDATES = 4, 256


@dataclass(frozen=True)
class SampleSet:
    samples: Iterator[Sample]
    """At least one. Pictures are decoded only as far as the caller reads."""
    rows: int | None
    """None if the set is not read to its end."""


def read_set(
    name: str, request: EngineRequest, cache: Cache, notices: list[str], wanted: int = 0, in_file_order: bool = False
) -> SampleSet:
    """`wanted` is how many samples the caller is likely to take."""
    source, tables = _open(name, request, cache)
    # An upload's absolute paths are its sender's, and mean nothing on this machine.
    roots = [] if UPLOAD_ID.fullmatch(name) else request.source_roots
    # textvqa is shuffled already, and its other shards need not be downloaded.
    most = None if in_file_order or name == "textvqa" else max(_LEAST_CANDIDATES, _CANDIDATES_A_SAMPLE * wanted)
    request.scratch_dir.mkdir(parents=True, exist_ok=True)
    return read_source(name, source, tables, roots, most, cache, request.scratch_dir, notices)


def read_source(
    name: str,
    source: FileSource,
    tables: list[str] | None,
    roots: Roots,
    most: int | None,
    cache: Cache,
    scratch: Path,
    notices: list[str],
) -> SampleSet:
    """Checks every row, and keeps `most` from across the set. With None, rows are read in order as they are needed."""
    is_whole_folder = tables is None
    if tables is None:
        tables = find_tables(source, lambda path: local_copy(source, path, cache), notices)
    folder = SampleFolder(source, roots, cache, notices)
    spread = SpreadRows(folder.rows(tables), most, scratch) if most else None
    samples = (folder.sample(row, number) for number, row in enumerate(spread or folder.rows(tables)))
    if (first := next(samples, None)) is None:
        fault = f"has no rows in {tables[0]}" if tables else "was not found, or holds no pictures and no table"
        raise VlmfarmError(ErrorCode.INVALID_DATASET, " ".join([f"The sample set {name} {fault}.", *notices]))
    if spread and tables and is_whole_folder and not folder.names_pictures and folder.has_picture_files():
        notices.append("No row of the table names a picture, so the set's pictures were not used.")
    return SampleSet(chain([first], samples), spread.count if spread else None)


def _open(name: str, request: EngineRequest, cache: Cache) -> tuple[FileSource, list[str] | None]:
    """The set's files, and its tables if the name settles which they are."""
    location, roots = check_dataset(name, request.source_roots), request.source_roots
    if location.kind == "named":
        from vlmfarm_storage.sources.hub import HubSource

        hub = HubSource(_TEXTVQA, kind="dataset")
        return hub, sorted(path for path in hub.paths if "validation" in path and path.endswith(".parquet"))
    if location.kind == "upload":
        return FolderSource(cache.entry("uploads", name, partial(_unpack_upload, name, request.uploads_url))), None
    file = Path(location.address)
    if location.kind == "s3" or not file.is_file():
        return open_source(location.address, roots), None
    parent = FolderSource(file.parent, roots)
    if file.suffix.lower() in TABLE_SUFFIXES:
        return parent, [file.name]
    pinned = PinnedFiles(cache)
    if file.stat().st_size > MAX_ARCHIVE_BYTES:
        raise too_large()
    key = pinned.digest(parent, file.name)
    return FolderSource(
        cache.entry("uploads", key, lambda folder: unpack_archive(pinned.copy(parent, file.name), folder))
    ), None


def _unpack_upload(upload: str, uploads_url: str | None, folder: Path) -> None:
    store = open_store(uploads_url) if uploads_url else None
    if store is None or not store.exists(upload):
        raise not_uploaded(upload)
    with TemporaryDirectory(dir=folder) as scratch:
        store.get_file(upload, archive := Path(scratch, "archive"))
        if not _holds(archive, upload):
            message = f"The stored copy of the sample set {upload} is damaged. Upload it again, and retry the job."
            raise VlmfarmError(ErrorCode.INVALID_DATASET, message)
        unpack_archive(archive, folder)


def _holds(archive: Path, upload: str) -> bool:
    try:
        return upload_id(archive) == upload
    except VlmfarmError:
        return False

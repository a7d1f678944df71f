"""A bundle's files, fetched in parallel parts, resumed, checked, and only then put in place."""

import hashlib
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.files import FOLDER_LOCK, PULL_STAGING, file_sha256, locked
from vlmfarm_core.jobs import Artifact
from vlmfarm_core.manifest import MANIFEST_NAME

PART_SIZE = 8 * 2**20

FetchRange = Callable[[Artifact, int, int], bytes]
OnBytes = Callable[[int, int], None]
"""Hears the bytes done and the bytes in all."""


class Download:
    """Parts arrive in parallel but are written in order: a partial file's length says where to go on."""

    def __init__(self, files: Sequence[Artifact], out_dir: Path, fetch: FetchRange, connections: int) -> None:
        self._files = sorted(files, key=lambda file: file.path == MANIFEST_NAME)  # the manifest lands last
        self._out_dir = out_dir.resolve()
        self._fetch = fetch
        self._connections = connections
        for file in files:
            if not self._target(file).parent.resolve().is_relative_to(self._out_dir) or file.path.endswith(".."):
                raise VlmfarmError(ErrorCode.INVALID_BUNDLE, f"The file {file.path!r} would land outside {out_dir}.")

    def run(self, on_bytes: OnBytes, force: bool) -> None:
        """A second download into the same folder waits for the first."""
        with locked(self._out_dir / FOLDER_LOCK):
            self._download(on_bytes, force)

    def _download(self, on_bytes: OnBytes, force: bool) -> None:
        wanted = [file for file in self._files if not self._is_in_place(file)]
        if not force:
            self._refuse_to_overwrite(wanted)
        (self._out_dir / PULL_STAGING).mkdir(parents=True, exist_ok=True)
        # What an earlier run left may be damaged, so a wrong checksum gets one fresh try.
        if damaged := self._stage(self._stage(wanted, on_bytes), on_bytes):
            raise VlmfarmError(
                ErrorCode.INVALID_BUNDLE,
                f"The checksum of {_names(damaged)} was wrong twice: the stored copy is damaged. No file was replaced.",
            )
        for file in wanted:
            self._target(file).parent.mkdir(parents=True, exist_ok=True)
            self._staged(file).replace(self._target(file))
        shutil.rmtree(self._out_dir / PULL_STAGING)

    def _stage(self, files: list[Artifact], on_bytes: OnBytes) -> list[Artifact]:
        """Completes the staged copies. Removes and returns those whose checksum is wrong."""
        starts = [min(_size(self._staged(file)), file.size) for file in files]
        total = sum(file.size for file in self._files)
        done = total - sum(file.size for file in files) + sum(starts)
        on_bytes(done, total)
        damaged = []
        ranges = ((file, *span) for file, start in zip(files, starts, strict=True) for span in _spans(start, file.size))
        with ThreadPoolExecutor(self._connections) as pool:
            parts = self._in_order(pool, ranges)
            for file, start in zip(files, starts, strict=True):
                self._staged(file).touch()
                with self._staged(file).open("r+b") as staged:
                    digest = hashlib.file_digest(staged, "sha256")
                    staged.seek(start)
                    for _ in _spans(start, file.size):
                        part = next(parts)
                        digest.update(part)
                        done += staged.write(part)
                        on_bytes(done, total)
                if digest.hexdigest() != file.sha256:
                    self._staged(file).unlink()
                    damaged.append(file)
        return damaged

    def _in_order(self, pool: ThreadPoolExecutor, ranges: Iterable[tuple[Artifact, int, int]]) -> Iterator[bytes]:
        """Like `pool.map`, but it runs only a few parts ahead, which bounds the memory."""
        ahead: deque[Future[bytes]] = deque()
        for file, start, stop in ranges:
            ahead.append(pool.submit(self._fetch, file, start, stop))
            if len(ahead) >= self._connections:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()

    def _refuse_to_overwrite(self, wanted: list[Artifact]) -> None:
        if all(file.path != MANIFEST_NAME for file in wanted):
            return  # the folder holds this very bundle, so what differs is damage
        if others := [file for file in wanted if self._target(file).exists() and not self._is_cut_off(file)]:
            raise VlmfarmError(
                ErrorCode.INVALID_REQUEST,
                f"{self._out_dir} already holds a different {_names(others)}. Name another folder, or use --force.",
            )

    def _is_cut_off(self, file: Artifact) -> bool:
        """Whether the file in place is the start of ours, so that replacing it loses nothing."""
        size = _size(self._target(file))
        with self._target(file).open("rb") as present:
            return size < file.size and all(
                present.read(stop - start) == self._fetch(file, start, stop) for start, stop in _spans(0, size)
            )

    def _is_in_place(self, file: Artifact) -> bool:
        if not self._target(file).is_file() or _size(self._target(file)) != file.size:
            return False
        return file_sha256(self._target(file)) == file.sha256

    def _target(self, file: Artifact) -> Path:
        return self._out_dir / file.path

    def _staged(self, file: Artifact) -> Path:
        return self._out_dir / PULL_STAGING / hashlib.sha256(f"{file.path} {file.sha256}".encode()).hexdigest()


def _spans(start: int, stop: int) -> Iterator[tuple[int, int]]:
    return ((offset, min(offset + PART_SIZE, stop)) for offset in range(start, stop, PART_SIZE))


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _names(files: Sequence[Artifact]) -> str:
    more = f" and {len(files) - 3} more" if len(files) > 3 else ""
    return ", ".join(file.path for file in files[:3]) + more

"""A worker's disk cache, shared by its processes and kept within a limit.

slots/<kind>/<hash>/files/   what the caller sees
slots/<kind>/<hash>/record   their size and checksum. Written last, it marks a finished entry; its time is the last use
slots/<kind>/<hash>/users/   an empty file for each farm job that has used the entry, and one for all other runs
holders/<id>/                the slots that one open Cache uses, and a lock that ends with its process
usage                        at least the bytes in use, so that nothing is scanned while there is room
"""

import hashlib
import json
import os
import shutil
import threading
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from filelock import FileLock
from xxhash import xxh3_128

from vlmfarm_core.files import is_locked

_RECORD = "record"
_USERS = "users"
_NO_JOB = "local"
# Eviction goes a little below the limit, so that a full cache is not scanned for every new entry.
_SLACK = 0.1


def content_key(*json_parts: object) -> str:
    return hashlib.sha256(json.dumps(json_parts, sort_keys=True).encode()).hexdigest()


def checksum(path: Path) -> str:
    """Finds damage at the speed of reading. It is no defence against forgery, so it never names content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxh3_128).hexdigest()


class Cache:
    """Whatever it returns has just been checked, and stays in place until it is closed, even past the limit."""

    def __init__(self, dir: Path, limit: int, job_id: str | None = None) -> None:
        self._user = job_id or _NO_JOB
        self.dir = dir.absolute()
        self.limit = limit
        self._holder = self.dir / "holders" / uuid.uuid4().hex
        self._alive = FileLock(self._holder / "lock", thread_local=False)
        self._thread_lock = threading.Lock()
        self._held: set[Path] = set()
        self._evict_above = limit

    def __enter__(self) -> Self:
        self.dir.mkdir(parents=True, exist_ok=True)
        with self._exclusive():
            self._holder.mkdir(parents=True)
            self._alive.acquire()
            (self._holder / "held").touch()
            if self._forget_dead_holders() or self._usage() is None:
                self._evict()
        return self

    def __exit__(self, *_: object) -> None:
        with self._exclusive():
            self._alive.release()
            shutil.rmtree(self._holder, ignore_errors=True)
            self._evict_above = self.limit
            self._count(0)

    def find(self, kind: str, key: str) -> Path | None:
        return self._use(self._hold(kind, key))

    def entry(self, kind: str, key: str, build: Callable[[Path], None]) -> Path:
        """The folder that `build` filled, earlier or else now. Others who ask for it meanwhile wait.

        Do not write to it: an entry that has changed in any way is built again.
        """
        slot = self._hold(kind, key)
        if found := self._use(slot):
            return found
        self._mark(slot)
        with FileLock(slot / "lock"):
            if found := _finished(slot):
                return found
            size = _fill(slot, build)
        with self._exclusive():
            self._count(size)
        return slot / "files"

    def keep_only(self, kept_jobs: Callable[[Collection[str]], set[str]]) -> bool:
        """Removes the entries that no remaining job has used. False if a running engine still holds one of them."""
        slots = list(self.dir.glob("slots/*/*"))
        job_ids = {user for slot in slots for user in _users(slot)} - {_NO_JOB}
        gone = job_ids - kept_jobs(job_ids)
        with self._exclusive():
            held = self._held_by_anyone()
            unwanted = {slot for slot in slots if _users(slot) <= gone}
            for slot in unwanted - held:
                _remove(slot)
            self._evict()
        return held.isdisjoint(unwanted)

    def _use(self, slot: Path) -> Path | None:
        if found := _finished(slot):
            self._mark(slot)
        return found

    def _mark(self, slot: Path) -> None:
        (slot / _USERS).mkdir(parents=True, exist_ok=True)
        (slot / _USERS / self._user).touch()

    def _held_by_anyone(self) -> set[Path]:
        self._forget_dead_holders()
        names = (name for file in self.dir.glob("holders/*/held") for name in file.read_text().splitlines())
        return {self.dir / "slots" / name for name in names}

    def _hold(self, kind: str, key: str) -> Path:
        name = f"{kind}/{content_key(key)[:32]}"
        slot = self.dir / "slots" / name
        if slot not in self._held:
            with self._exclusive(), (self._holder / "held").open("a") as held:
                held.write(name + "\n")
            self._held.add(slot)
        return slot

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        with self._thread_lock, FileLock(self.dir / "lock", poll_interval=0.005):
            yield

    def _usage(self) -> int | None:
        try:
            return int((self.dir / "usage").read_text())
        except FileNotFoundError, ValueError:
            return None

    def _count(self, added: int) -> None:
        usage = self._usage()
        if usage is None or usage + added > self._evict_above:
            self._evict()
        elif added:
            (self.dir / "usage").write_text(str(usage + added))

    def _forget_dead_holders(self) -> bool:
        dead = [holder for holder in (self.dir / "holders").iterdir() if not is_locked(holder / "lock")]
        for holder in dead:
            shutil.rmtree(holder)
        return bool(dead)

    def _evict(self) -> None:
        """Removes unfinished builds that nobody holds, then the entries that were used longest ago."""
        held, usage, unused = self._held_by_anyone(), 0, []
        for slot in self.dir.glob("slots/*/*"):
            if (record := _record(slot)) is None:
                if slot not in held:
                    shutil.rmtree(slot, ignore_errors=True)
                continue
            size, _ = record
            usage += size
            if slot not in held:
                unused.append(((slot / _RECORD).stat().st_mtime_ns, size, slot))
        goal = self.limit * (1 - _SLACK) if usage > self.limit else self.limit
        for _, size, slot in sorted(unused):
            if usage <= goal:
                break
            _remove(slot)
            usage -= size
        self._evict_above = self.limit if usage <= self.limit else int(usage * (1 + _SLACK))
        (self.dir / "usage").write_text(str(usage))


def _users(slot: Path) -> set[str]:
    return {file.name for file in slot.glob(f"{_USERS}/*")}


def _remove(slot: Path) -> None:
    (slot / _RECORD).unlink(missing_ok=True)  # First, so that a half-removed entry is not taken as finished.
    shutil.rmtree(slot, ignore_errors=True)


def _fill(slot: Path, build: Callable[[Path], None]) -> int:
    (slot / _RECORD).unlink(missing_ok=True)
    for leftover in slot.glob("files*"):
        shutil.rmtree(leftover)
    staging = slot / f"files-{uuid.uuid4().hex}"
    staging.mkdir()
    try:
        build(staging)
        size, digest = _measure(staging)
        staging.rename(slot / "files")
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    (slot / _RECORD).write_text(f"{size} {digest}")
    return size


def _finished(slot: Path) -> Path | None:
    files, record = slot / "files", _record(slot)
    try:
        if record is None or not files.is_dir() or _measure(files) != record:
            return None
        os.utime(slot / _RECORD)
    except FileNotFoundError:  # Another process has found it damaged too.
        return None
    return files


def _record(slot: Path) -> tuple[int, str] | None:
    try:
        size, digest = (slot / _RECORD).read_text().split()
        return int(size), digest
    except FileNotFoundError, ValueError:
        return None


def _measure(folder: Path) -> tuple[int, str]:
    """Its size and its checksum. A link counts by its address, since its target is an entry of its own."""
    files = [path for path in folder.rglob("*") if not path.is_dir()]
    contents = {
        path.relative_to(folder).as_posix(): str(path.readlink()) if path.is_symlink() else checksum(path)
        for path in files
    }
    return sum(path.lstat().st_size for path in files), content_key(contents)

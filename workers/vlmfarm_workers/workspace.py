"""A worker's folders. It holds a lock in its scratch folder, so an unlocked folder is a dead worker's."""

import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress

from filelock import FileLock

from vlmfarm_core.files import is_locked
from vlmfarm_core.settings import Settings
from vlmfarm_storage.objects.folder import disk_errors

_LOCK = "lock"


class Workspace:
    def __init__(self, settings: Settings, worker_id: str) -> None:
        self._cache = settings.cache_dir
        self._most_disk = settings.worker_disk or sys.maxsize
        self._all = settings.scratch_dir / "workers"
        self.folder = self._all / worker_id
        with disk_errors(self._all):
            self._all.mkdir(parents=True, exist_ok=True)
            with self._registry():
                self.folder.mkdir(mode=0o700)
                self._lock = FileLock(self.folder / _LOCK, thread_local=False)
                self._lock.acquire()
        self.measure_cache()

    def measure_cache(self) -> None:
        size = 0
        for path in self._cache.rglob("*"):
            with suppress(FileNotFoundError):
                status = path.lstat()
                size += status.st_size // status.st_nlink
        self._cache_size = size

    def disk(self) -> int:
        """The bytes that jobs can have: those that are free, and those that the cache can give up."""
        return min(shutil.disk_usage(self.folder).free + self._cache_size, self._most_disk)

    def clear_dead_workers(self) -> Iterator[str]:
        """Yields the id of each worker of this node that has died, and then removes its folder."""
        with self._registry():
            dead = [folder for folder in self._all.iterdir() if not is_locked(folder / _LOCK)]
        for folder in dead:
            yield folder.name
            shutil.rmtree(folder, ignore_errors=True)

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _registry(self) -> FileLock:
        """Held from making a folder to locking it, so that nobody sees it in between."""
        return FileLock(self._all.with_suffix(".lock"))

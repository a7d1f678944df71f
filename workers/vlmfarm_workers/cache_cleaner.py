"""Takes deleted jobs' and uploads' data out of the worker's cache."""

from functools import partial

from vlmfarm_engine.system.cache import Cache
from vlmfarm_services.services import Services
from vlmfarm_storage.records import counters, retention


class CacheCleaner:
    """Goes by the farm's count of deletions, so a worker that was away catches up and an idle one scans nothing."""

    def __init__(self, services: Services) -> None:
        self._database, self._settings = services.database, services.settings
        self._deletions_seen = 0.0

    def look_again(self) -> None:
        self._deletions_seen = 0

    def clean(self) -> None:
        deletions = sum(counters.read_counters(self._database)[counters.DELETIONS].values())
        if deletions == self._deletions_seen:
            return
        with Cache(self._settings.cache_dir, self._settings.cache_limit) as cache:
            if cache.keep_only(partial(retention.jobs_with_their_data, self._database)):
                self._deletions_seen = deletions

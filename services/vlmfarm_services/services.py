"""The database, store and broker that the settings name."""

import copy
import logging
import threading
from typing import Self

from vlmfarm_core.errors import VlmfarmError, is_outage
from vlmfarm_core.settings import Settings
from vlmfarm_services.broker import Broker
from vlmfarm_storage.database import Database
from vlmfarm_storage.layout import BUNDLES, PROGRESS, UPLOADS
from vlmfarm_storage.objects import open_store
from vlmfarm_storage.records import retention, sweeps
from vlmfarm_storage.records.store_identity import join_store
from vlmfarm_storage.sources.roots import except_for, roots_of_team

log = logging.getLogger(__name__)


class Services:
    """Connects to nothing until it is used. `is_whole_farm` says that no other process need share its store."""

    def __init__(self, settings: Settings, is_whole_farm: bool = False) -> None:
        self.settings = settings
        self.broker = Broker(settings)
        self.database = self._whole_database = Database(
            settings.database_url, settings.delivery_targets, self.broker.send
        )
        self.store = open_store(settings.store_url, settings.store_public_endpoint)
        self._store_is_chosen = is_whole_farm or "store_url" in settings.model_fields_set
        self._store_is_confirmed = threading.Event()  # Shared with the teams' views.

    def of_team(self, team: str) -> Self:
        """The farm as one team sees it: its own rows, and its own source roots."""
        view = copy.copy(self)
        view.database = self._whole_database.of_team(team)
        return view

    @property
    def source_roots(self) -> list[str]:
        """Less the farm's own places, since a path must not get round the owner of an upload or a bundle."""
        settings, team = self.settings, self.database.team
        private = [self.place(UPLOADS), settings.cache_dir, settings.scratch_dir, settings.uploads_dir]
        if team:
            private += [self.place(BUNDLES), self.place(PROGRESS)]
        return except_for(roots_of_team(settings.source_roots, team), map(str, private))

    def place(self, prefix: str) -> str:
        """The address of a folder in the store, for the engine."""
        return f"{self.settings.store_url.rstrip('/')}/{prefix}"

    def prepare(self) -> None:
        """Migrates SQLite. Refuses another database that needs it, and a store that is not the farm's.

        An outage is no reason not to start.
        """
        if self.database.file:
            self.database.migrate()
        if outage := self.refuse_other_store():
            log.warning("%s", outage)

    def confirm_store(self) -> None:
        """Call it before changing the store. Once it has passed, it costs nothing."""
        if not self._store_is_confirmed.is_set():
            self._whole_database.check()
            join_store(self._whole_database, self.store, self._store_is_chosen)
            retention.adopt_uploads(self._whole_database, self.store)
            self._store_is_confirmed.set()

    def refuse_other_store(self) -> VlmfarmError | None:
        """Like `confirm_store`, but an outage is returned and not raised."""
        try:
            self.confirm_store()
        except VlmfarmError as error:
            if not is_outage(error):
                raise
            return error
        return None

    def sweep(self, only: str | None = None) -> None:
        """Removes the files that nothing refers to: all, or `only` those of one job or upload."""
        self.confirm_store()
        sweeps.sweep(self._whole_database, self.store, self.settings.lease_seconds, only)

"""The database, store and broker that the settings name."""

import logging

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.settings import Settings
from vlmfarm_storage.database import Database
from vlmfarm_storage.objects import open_store
from vlmfarm_workers.broker import Broker

log = logging.getLogger(__name__)


class Services:
    """Connects to nothing until it is used."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.database = Database(settings.database_url, settings.delivery_targets)
        self.store = open_store(settings.store_url, settings.store_public_endpoint)
        self.broker = Broker(settings)

    def prepare(self) -> None:
        """Migrates SQLite, and refuses another database that needs it. An outage is no reason not to start."""
        if self.database.file:
            self.database.migrate()
        try:
            self.database.check()
        except VlmfarmError as error:
            if error.code != ErrorCode.STORAGE_UNAVAILABLE:
                raise
            log.warning("%s", error)

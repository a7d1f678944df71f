"""The API in the test's own process, with no worker."""

from fastapi.testclient import TestClient

from vlmfarm_api.app import create_app
from vlmfarm_core.settings import Settings
from vlmfarm_services.services import Services


def api_client(data_dir, **settings):
    """Its `services` attribute has the database and the store."""
    services = Services(Settings(data_dir=data_dir, **settings))
    services.database.migrate()
    client = TestClient(create_app(services), base_url="http://127.0.0.1:8000")
    client.services = services
    return client

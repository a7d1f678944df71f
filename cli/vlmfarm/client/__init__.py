"""The API's typed client."""

from vlmfarm.client.farm import Client

__all__ = ["Client"]

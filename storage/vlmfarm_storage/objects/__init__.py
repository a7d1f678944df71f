"""One interface to stored files, in a folder or on S3."""

from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_storage.objects.base import ObjectStore, StoredObject
from vlmfarm_storage.objects.folder import FolderStore

__all__ = ["ObjectStore", "StoredObject", "open_store"]


def open_store(url: str, public_endpoint: str | None = None) -> ObjectStore:
    """Opens a folder, a file:// URL or s3://bucket/prefix. Download links name `public_endpoint` if it is given."""
    if url.startswith("s3://"):
        from vlmfarm_storage.objects.s3 import S3Store  # boto3 is slow to import

        return S3Store(url, public_endpoint)
    if url.startswith("file://"):
        return FolderStore(Path(url2pathname(urlsplit(url).path)))
    if "://" in url:
        scheme = url.partition("://")[0]
        raise VlmfarmError(ErrorCode.INVALID_REQUEST, f"A store is a folder or s3://bucket/prefix, not {scheme}://.")
    return FolderStore(Path(url))

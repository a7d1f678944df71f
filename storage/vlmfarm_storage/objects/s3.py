"""An object store under a prefix of an S3 bucket."""

import logging
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import boto3
from boto3.exceptions import Boto3Error
from boto3.s3.transfer import TransferConfig
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from s3transfer.exceptions import S3DownloadFailedError

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_storage.objects.base import CHUNK_SIZE, ObjectStore, StoredObject
from vlmfarm_storage.objects.folder import disk_errors

log = logging.getLogger(__name__)
_LINK_SECONDS = 6 * 3600
_TRANSFER = TransferConfig(multipart_threshold=16 * 2**20, multipart_chunksize=16 * 2**20, max_concurrency=8)
_CONFIG = Config(
    signature_version="s3v4",
    connect_timeout=5,
    read_timeout=60,
    retries={"mode": "standard", "total_max_attempts": 3},
    max_pool_connections=32,
)
_IMPATIENT = _CONFIG.merge(Config(connect_timeout=2, read_timeout=2, retries={"total_max_attempts": 1}))
# Object Lock needs the checksums that boto3 adds by default, and many servers other than Amazon's refuse them.
_WITHOUT_CHECKSUMS = Config(request_checksum_calculation="when_required", response_checksum_validation="when_required")
# Links would otherwise name the global address, which does not serve newer regions.
_REGIONAL = Config(s3={"addressing_style": "virtual"})


class S3Store(ObjectStore):
    def __init__(self, url: str, public_endpoint: str | None = None) -> None:
        self.bucket, _, prefix = url.removeprefix("s3://").partition("/")
        self._root = _folder(prefix)
        self._public_endpoint = public_endpoint

    @cached_property
    def client(self) -> Any:
        return _connect(_CONFIG)

    @cached_property
    def _impatient_client(self) -> Any:
        return _connect(_IMPATIENT)

    @cached_property
    def _public_client(self) -> Any:
        return _connect(_CONFIG, self._public_endpoint)

    def uri(self, prefix: str = "") -> str:
        return f"s3://{self.bucket}/{self._root}{_folder(prefix)}"

    def put_file(self, key: str, source: Path, proceed: Callable[[], None] = lambda: None) -> None:
        proceed()
        with self._errors():
            self.client.upload_file(
                str(source), self.bucket, self._root + key, Config=_TRANSFER, Callback=lambda _: proceed()
            )

    def put_bytes(self, key: str, content: bytes) -> None:
        with self._errors():
            self.client.put_object(Bucket=self.bucket, Key=self._root + key, Body=content)

    def get_file(self, key: str, target: Path) -> None:
        with disk_errors(target.parent), self._errors(key):
            target.parent.mkdir(parents=True, exist_ok=True)
            self.client.download_file(self.bucket, self._root + key, str(target), Config=_TRANSFER)

    def stream(self, key: str, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
        if stop is not None and stop <= start:
            return
        part = {"Range": f"bytes={start}-{stop - 1 if stop else ''}"} if start or stop else {}
        with self._errors(key):
            answer = self.client.get_object(Bucket=self.bucket, Key=self._root + key, **part)
            with closing(answer["Body"]) as body:
                yield from body.iter_chunks(CHUNK_SIZE)

    def size(self, key: str) -> int:
        with self._errors(key):
            return int(self.client.head_object(Bucket=self.bucket, Key=self._root + key)["ContentLength"])

    def version(self, key: str) -> str:
        with self._errors(key):
            return str(self.client.head_object(Bucket=self.bucket, Key=self._root + key)["ETag"])

    def list(self, prefix: str = "") -> Iterator[StoredObject]:
        with self._errors():
            for page in self._pages("list_objects_v2", _folder(prefix)):
                for entry in page.get("Contents", []):
                    if not entry["Key"].endswith("/"):  # consoles make such objects to stand for folders
                        yield StoredObject(entry["Key"].removeprefix(self._root), entry["Size"], entry["ETag"])

    def abort_uploads(self, prefix: str) -> None:
        self._abort_uploads(_folder(prefix))

    def delete(self, key: str) -> None:
        self._abort_uploads(key)
        with self._errors():
            self.client.delete_object(Bucket=self.bucket, Key=self._root + key)

    def delete_prefix(self, prefix: str) -> None:
        self.abort_uploads(prefix)
        with self._errors():
            # One at a time: servers disagree on the checksum that a batch needs.
            for page in self._pages("list_objects_v2", _folder(prefix)):
                for entry in page.get("Contents", []):
                    self.client.delete_object(Bucket=self.bucket, Key=entry["Key"])

    def check(self) -> None:
        with self._errors():
            self._impatient_client.list_objects_v2(Bucket=self.bucket, Prefix=self._root, MaxKeys=1)

    def download_link(self, key: str) -> str:
        with self._errors():
            target = {"Bucket": self.bucket, "Key": self._root + key}
            return str(self._public_client.generate_presigned_url("get_object", target, ExpiresIn=_LINK_SECONDS))

    def _pages(self, operation: str, prefix: str) -> Any:
        return self.client.get_paginator(operation).paginate(Bucket=self.bucket, Prefix=self._root + prefix)

    def _abort_uploads(self, start: str) -> None:
        with self._errors():
            try:
                for page in self._pages("list_multipart_uploads", start):
                    for upload in page.get("Uploads", []):
                        with suppress(self.client.exceptions.NoSuchUpload):
                            self.client.abort_multipart_upload(
                                Bucket=self.bucket, Key=upload["Key"], UploadId=upload["UploadId"]
                            )
            except ClientError as error:
                # These take permissions of their own. Lacking them must not keep finished files from being deleted.
                if error.response["Error"].get("Code") != "AccessDenied":
                    raise
                log.warning("Unfinished uploads stay in %s: %s", self.uri(), error)

    @contextmanager
    def _errors(self, key: str | None = None) -> Iterator[None]:
        try:
            yield
        except (ClientError, BotoCoreError, Boto3Error, S3DownloadFailedError) as error:
            if key and isinstance(error, ClientError) and error.response["Error"].get("Code") in ("404", "NoSuchKey"):
                raise FileNotFoundError(self.uri() + key) from None
            raise VlmfarmError(ErrorCode.STORAGE_UNAVAILABLE, f"Cannot use {self.uri()}: {error}") from error


def _connect(config: Config, endpoint: str | None = None) -> Any:
    connect = partial(boto3.Session().client, "s3", endpoint_url=endpoint)
    client = connect(config=config.merge(_WITHOUT_CHECKSUMS))
    is_amazon = str(urlsplit(client.meta.endpoint_url).hostname).endswith((".amazonaws.com", ".amazonaws.com.cn"))
    return connect(config=config.merge(_REGIONAL)) if is_amazon else client


def _folder(prefix: str) -> str:
    return f"{prefix.strip('/')}/" if prefix.strip("/") else ""

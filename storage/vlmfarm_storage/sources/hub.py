"""One commit of a Hugging Face repository as a source."""

import hashlib
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import httpx
from huggingface_hub import HfApi, constants, errors, get_session, hf_hub_url, snapshot_download, try_to_load_from_cache
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import disable_progress_bars

from vlmfarm_core.errors import ErrorCode, VlmfarmError, is_disk_full
from vlmfarm_core.files import file_sha256
from vlmfarm_storage.sources.base import RemoteSource, SourceFile, local_file

_TIMEOUT_SECONDS = 20
_RATE_LIMIT_SECONDS = 300
_SHA256_LENGTH = 64


class HubSource(RemoteSource):
    """With HF_HUB_OFFLINE set, it has what the user's Hugging Face cache has."""

    commit: str

    def __init__(self, name: str, revision: str | None = None, kind: Literal["model", "dataset"] = "model") -> None:
        self.name = name
        self._kind = kind
        self._revision = revision or "main"
        self._api = HfApi()
        self._snapshot: Path | None = None
        with self._errors():
            if constants.HF_HUB_OFFLINE:
                self._snapshot = Path(
                    snapshot_download(
                        name, repo_type=kind, revision=revision, local_files_only=True, allow_patterns="config.json"
                    )
                )
                self.commit = self._snapshot.name
            else:
                info = self._api.repo_info(name, repo_type=kind, revision=self._revision, timeout=_TIMEOUT_SECONDS)
                self.commit = str(info.sha)

    def _list(self) -> Iterable[SourceFile]:
        if self._snapshot:
            for path in self._snapshot.rglob("*"):
                if path.is_file():
                    yield local_file(path.relative_to(self._snapshot).as_posix(), path.stat())
            return
        # The client's own `list_repo_tree` has no time-out.
        url: str | None = f"{self._api.endpoint}/api/{self._kind}s/{self.name}/tree/{self.commit}?recursive=true"
        with self._errors():
            while url:
                page = get_session().get(url, headers=build_hf_headers(), timeout=_TIMEOUT_SECONDS)
                hf_raise_for_status(page)
                for item in page.json():
                    if item["type"] == "file":
                        yield SourceFile(item["path"], item["size"], (item.get("lfs") or item)["oid"])
                url = page.links.get("next", {}).get("url")

    def local_path(self, path: str) -> Path | None:
        return (self._snapshot / path).resolve() if self._snapshot else None

    def download(self, path: str, target: Path) -> None:
        """From the user's own Hugging Face cache, if that has a sound copy."""
        found = try_to_load_from_cache(self.name, path, revision=self.commit, repo_type=self._kind)
        if isinstance(found, str):
            shutil.copyfile(found, target)
            if self._snapshot or _has_hash(target, self.file(path).version):
                return
        # A cache of its own: nothing then escapes the worker's disk limit, or is read from a damaged copy.
        with self._errors(), disable_progress_bars(), TemporaryDirectory(dir=target.parent) as folder:
            found = self._api.hf_hub_download(
                self.name, path, repo_type=self._kind, revision=self.commit, cache_dir=folder
            )
            Path(found).resolve().replace(target)

    def read_start(self, path: str, size: int) -> bytes:
        if self._snapshot:
            return super().read_start(path, size)
        url = hf_hub_url(self.name, path, repo_type=self._kind, revision=self.commit)
        headers, start = build_hf_headers() | {"Range": f"bytes=0-{size - 1}"}, bytearray()
        with (
            self._errors(),
            get_session().stream(
                "GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT_SECONDS
            ) as answer,
        ):
            hf_raise_for_status(answer)
            for chunk in answer.iter_bytes():  # A mirror may ignore the range.
                if len(start := start + chunk) >= size:
                    break
        return bytes(start[:size])

    @contextmanager
    def _errors(self) -> Iterator[None]:
        not_found = ErrorCode.MODEL_NOT_FOUND if self._kind == "model" else ErrorCode.INVALID_DATASET
        try:
            yield
        except errors.GatedRepoError as error:
            message = f"{self.name} is gated. Accept its terms on the hub, and set HF_TOKEN to that account's token."
            raise VlmfarmError(ErrorCode.MODEL_GATED, message) from error
        except errors.RevisionNotFoundError as error:
            raise VlmfarmError(not_found, f"{self.name} has no revision {self._revision!r}.") from error
        except (OSError, httpx.HTTPError, errors.XetDownloadError) as error:
            if is_disk_full(error):
                raise
            if constants.HF_HUB_OFFLINE:
                message = f"{self.name} is not in the Hugging Face cache, and HF_HUB_OFFLINE is set."
                raise VlmfarmError(not_found, message) from error
            # The client reports a refused download as a file that its cache lacks.
            reason = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
            status = reason.response.status_code if isinstance(reason, errors.HfHubHTTPError) else None
            if status in (400, 401, 403, 404):
                message = (
                    f"The {self._kind} {self.name} was not found on the hub at revision {self._revision!r} "
                    f"(HTTP {status}). Check the name; if it is private or gated, set HF_TOKEN."
                )
                raise VlmfarmError(not_found, message) from error
            cause = str(reason or error).strip().partition("\n")[0] or type(error).__name__
            message = f"Cannot get {self.name} from the hub: {cause}"
            pause = _RATE_LIMIT_SECONDS if status == httpx.codes.TOO_MANY_REQUESTS else 0
            raise VlmfarmError(ErrorCode.STORAGE_UNAVAILABLE, message, pause) from error


def _has_hash(file: Path, expected: str) -> bool:
    """The hub names a large file by its SHA-256, and a small one as Git does."""
    if len(expected) == _SHA256_LENGTH:
        return file_sha256(file) == expected
    content = file.read_bytes()
    return hashlib.sha1(b"blob %d\0" % len(content) + content, usedforsecurity=False).hexdigest() == expected

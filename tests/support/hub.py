"""A server on loopback that answers the Hugging Face client as the hub does."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

_API = re.compile(r"/api/(?:models|datasets)/([^/]+/[^/]+)/(revision|tree)/([^/]+)")
_FILE = re.compile(r"(?:/datasets)?/([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)")


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repositories, self.gated, self.downloads, self.is_down = {}, set(), [], False
        self.refusals = {}
        """A status for the next request about each repository."""
        self.silence_ends = threading.Event()
        """Until then, requests about the organisation `silent` get no answer."""

    def environment(self, folder):
        """For another process."""
        return {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}", "HF_HOME": str(folder), "HF_TOKEN": ""}

    def handle_error(self, *_):
        """A client that has given up is no news."""

    def publish(self, name, files):
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.repositories.setdefault(name, {}).update({"main": (commit, files), commit: (commit, files)})
        return commit


def aim_client(monkeypatch, port):
    """The client works out both of these from HF_ENDPOINT when it is imported."""
    address = f"http://127.0.0.1:{port}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")


@contextmanager
def running_hub():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.silence_ends.set()
            hub.shutdown()


@contextmanager
def local_hub(monkeypatch, user_cache):
    with running_hub() as hub:
        aim_client(monkeypatch, hub.server_port)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(user_cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield hub


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, body = self._answer()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def _answer(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        match = _API.fullmatch(path) or _FILE.fullmatch(path)
        if match and match[1].startswith("silent/"):
            hub.silence_ends.wait()
        if match and (status := hub.refusals.pop(match[1], None)):
            return status, {}, b""
        if hub.is_down:
            return 503, {}, b""
        if not match or match[1] not in hub.repositories:
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        if match[3] not in hub.repositories[match[1]]:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        commit, files = hub.repositories[match[1]][match[3]]
        ids = {name: hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest() for name, content in files.items()}
        if match[2] == "revision":
            return 200, {}, json.dumps({"id": match[1], "sha": commit}).encode()
        if match[2] == "tree":
            tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": ids[name]} for name in files]
            return 200, {}, json.dumps(tree).encode()
        if match[1] in hub.gated:
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        if wanted := re.fullmatch(r"bytes=0-(\d+)", self.headers.get("Range", "")):
            return 206, {}, files[match[4]][: int(wanted[1]) + 1]
        if self.command == "GET":
            hub.downloads.append(match[4])
        return 200, {"ETag": f'"{ids[match[4]]}"', "X-Repo-Commit": commit}, files[match[4]]

    def log_message(self, *_):
        pass

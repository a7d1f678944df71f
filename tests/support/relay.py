"""An HTTP relay in front of a farm, which records requests and spoils the answers that a test picks."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx


class Relay:
    """`spoil(request, body)` gives the body to send: a shorter one breaks off, None hangs up, a number is a status."""

    def __init__(self, target):
        self.requests = []
        self.spoil = lambda request, body: body
        self._upstream = httpx.Client(base_url=target, trust_env=False, timeout=120)
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.relay = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
        self._upstream.close()

    def spoil_once(self, picks, change):
        chances = iter([True])
        self.spoil = lambda request, body: change(body) if picks(request) and next(chances, False) else body


class _Handler(BaseHTTPRequestHandler):
    def forward(self):
        relay = self.server.relay
        relay.requests.append(self)
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        answer = relay._upstream.request(self.command, self.path, headers=self.headers.items(), content=content)
        body = relay.spoil(self, answer.content)
        if isinstance(body, int):
            self.send_error(body)
        elif body is not None:
            self.send_response_only(answer.status_code)
            for name, value in answer.headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    do_GET = do_POST = do_DELETE = forward

    def log_message(self, *_):
        pass

"""A web server on loopback, whose one reply a test can set."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

CONTENT = bytes(range(256)) * 3000


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requested.append(self.path)
        self.send_response(server.status)
        for name, value in ({"Content-Length": len(server.body)} | server.headers).items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(server.body)
        if server.stall:
            server.finished.wait()

    def log_message(self, *arguments):
        pass


@pytest.fixture(name="server")
def serving(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(
            body=CONTENT, status=200, headers={}, stall=False, requested=[], finished=threading.Event()
        )
        server.url = f"http://127.0.0.1:{server.server_port}/"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("STYLEGAN_XL_MIRROR", server.url)
        monkeypatch.setenv("FEDGLAD_CACHE", str(tmp_path))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.finished.set()
        server.shutdown()

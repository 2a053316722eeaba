"""A real S3 server on loopback, and a proxy before it that counts requests and can misbehave. Import the fixtures."""

import contextlib
import http.client
import http.server
import os
import threading
import time

import pytest

from blockmgr.bench.s3_server import BUCKET, S3Server


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with contextlib.closing(S3Server(tmp_path_factory.mktemp("s3"))) as server:
        yield server


@pytest.fixture
def s3(s3_server, monkeypatch):
    """The bucket's URL. The environment leads to that server and to no other."""
    for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    for name, value in s3_server.variables.items():
        monkeypatch.setenv(name, value)
    return f"s3://{BUCKET}"


class Proxy(http.server.ThreadingHTTPServer):
    """`refuse(method)` may give a status and a code to answer with, in a body that quotes the request as S3's do."""

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target, self.requests, self.sent, self.delay = port, [], 0, 0
        self.refuse = lambda method: None
        self.open = threading.Event()
        self.open.set()

    def handle_error(self, request, address):
        """Clients hang up on a proxy that hangs."""


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        proxy, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        proxy.requests.append((self.command, self.path))
        proxy.open.wait()
        time.sleep(proxy.delay)
        if refusal := proxy.refuse(self.command):
            status, headers = refusal[0], []
            body = f"<Error><Code>{refusal[1]}</Code><Request>{self.headers}</Request></Error>".encode()
        else:
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", proxy.target)) as server:
                server.request(self.command, self.path, body, dict(self.headers))
                answer = server.getresponse()
                status, headers, body = answer.status, answer.getheaders(), answer.read()
        self.send_response_only(status)
        for name, value in [
            *(each for each in headers if each[0].lower() not in _FRAMING),
            ("Content-Length", len(body)),
        ]:
            self.send_header(name, value)
        self.end_headers()
        proxy.sent += len(body)
        self.wfile.write(body)

    do_PUT = do_POST = do_DELETE = do_GET


_FRAMING = ("content-length", "transfer-encoding", "connection")


@pytest.fixture
def proxy(s3, s3_server, monkeypatch):
    with Proxy(s3_server.port) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        yield server
        server.open.set()
        server.shutdown()

"""Local stand-ins for S3 and GCS, and a proxy that adds latency and outages to them. The tests use these too."""

import http.client
import json
import os
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple

LOOPBACK = "127.0.0.1"
BUCKET = "bucket"
START_SECONDS = 90
# With these, no client looks for real credentials or asks a cloud's metadata service.
DUMMY_ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "GCE_METADATA_ROOT": f"{LOOPBACK}:9",
    "GCE_METADATA_HOST": f"{LOOPBACK}:9",
}
# The emulator serves one request at a time, but pyarrow begins a second download before it drops the first, to seek.
_THREADED_GCS = """
import http.server, runpy
http.server.HTTPServer = http.server.ThreadingHTTPServer
runpy.run_module("gcp_storage_emulator", run_name="__main__")
"""


class Store(NamedTuple):
    """A bucket. Call it with a path to get that path's URI."""

    scheme: str
    port: int
    host: str = LOOPBACK

    def __call__(self, path: str) -> str:
        options = f"endpoint_override={self.host}:{self.port}&scheme=http"
        if self.scheme == "gs":
            return f"gs://anonymous@{BUCKET}/{path}?{options}"
        return f"s3://{BUCKET}/{path}?{options}&region=us-east-1"


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return probe.getsockname()[1]


@contextmanager
def _server(arguments: list[str], first_request: urllib.request.Request) -> Iterator[None]:
    os.environ.update(DUMMY_ENVIRONMENT)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            deadline = time.monotonic() + START_SECONDS
            while True:
                with suppress(OSError):
                    opener.open(first_request)
                    break
                if time.monotonic() > deadline or server.poll() is not None:
                    raise RuntimeError(f"No server answered at {first_request.full_url}.")
                time.sleep(0.05)
            yield
        finally:
            server.kill()


@contextmanager
def s3_server() -> Iterator[Store]:
    port = free_port()
    make_bucket = urllib.request.Request(f"http://{LOOPBACK}:{port}/{BUCKET}", method="PUT")
    with _server(["-m", "moto.server", "-H", LOOPBACK, "-p", str(port)], make_bucket):
        yield Store("s3", port)


@contextmanager
def gcs_server() -> Iterator[Store]:
    port = free_port()
    make_bucket = urllib.request.Request(
        f"http://{LOOPBACK}:{port}/storage/v1/b?project=test",
        data=json.dumps({"name": BUCKET}).encode(),
        headers={"Content-Type": "application/json"},
    )
    with _server(["-c", _THREADED_GCS, "start", "-H", LOOPBACK, "--port", str(port), "-M"], make_bucket):
        yield Store("gs", port)


class Request(NamedTuple):
    method: str
    path: str
    response_bytes: int


class Proxy(ThreadingHTTPServer):
    """Forwards requests to a store, and notes them. Use it in a `with` block, and reach it through `store`."""

    daemon_threads = True

    def __init__(self, behind: Store, latency: float = 0.0, host: str = LOOPBACK) -> None:
        super().__init__((host, 0), _Forwarder)
        self.behind = behind
        self.latency = latency
        self.store = behind._replace(port=self.server_address[1], host=host)
        self.requests: list[Request] = []
        # It gives the status with which to refuse a request, from its method and path, or None to forward it.
        self.refusal: Callable[[str, str], int | None] = lambda method, path: None
        self.refused = 0

    def __enter__(self) -> "Proxy":
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.05}, daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()
        self.server_close()

    def fail_for(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        self.refusal = lambda method, path: 503 if time.monotonic() < end else None

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A client that is killed in the middle of a request is no error here."""


class _Forwarder(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Proxy

    def _forward(self) -> None:
        body = self._read_body()
        time.sleep(self.server.latency)
        status = self.server.refusal(self.command, self.path)
        if status:
            self.server.refused += 1
            self._answer(status, {"Content-Length": "0"}, b"")
            return

        headers = {name: value for name, value in self.headers.items() if name.lower() not in _HOP_HEADERS}
        connection = http.client.HTTPConnection(self.server.behind.host, self.server.behind.port)
        connection.request(self.command, self.path, body or None, headers)
        response = connection.getresponse()
        content = response.read()
        connection.close()
        self.server.requests.append(Request(self.command, self.path, len(content)))
        headers = {name: value for name, value in response.getheaders() if name.lower() not in _HOP_HEADERS}
        length = response.getheader("Content-Length", "0") if self.command == "HEAD" else str(len(content))
        self._answer(response.status, headers | {"Content-Length": length}, content)

    def _read_body(self) -> bytes:
        if self.headers.get("Transfer-Encoding") != "chunked":
            expected = int(self.headers.get("Content-Length", 0))
            body = self.rfile.read(expected)
            if len(body) < expected:
                raise ConnectionError("The client is gone.")
            return body
        chunks = []
        while size := int(self.rfile.readline().split(b";")[0], 16):
            chunks.append(self.rfile.read(size))
            self.rfile.readline()
        self.rfile.readline()
        return b"".join(chunks)

    def _answer(self, status: int, headers: dict[str, str], content: bytes) -> None:
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = do_PATCH = _forward


_HOP_HEADERS = ("connection", "content-length", "expect", "transfer-encoding")

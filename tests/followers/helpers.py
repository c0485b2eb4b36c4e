import asyncio
import json
import ssl
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from time import monotonic
from typing import NamedTuple

from nats_sinks import CustodyError, Runner
from tests.evidence.helpers import ask, run


class Request(NamedTuple):
    path: str
    headers: dict
    body: bytes
    status: int | None
    at: float


class Receiver(ThreadingHTTPServer):
    """`answer(body)` gives a status and headers. With the status None it hangs up."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.requests, self.answer, self.scheme = [], lambda body: (204, {}), "http"

    @property
    def url(self):
        return f"{self.scheme}://127.0.0.1:{self.server_port}/ingest"

    def lines(self):
        return [line for each in self.requests if each.status == 204 for line in each.body.splitlines()]

    def sequences(self):
        return [json.loads(line)["stream_sequence"] for line in self.lines()]

    def handle_error(self, *arguments):
        pass  # Tests break connections on purpose.


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        status, headers = self.server.answer(body)
        self.server.requests.append(Request(self.path, dict(self.headers), body, status, monotonic()))
        if status is None:
            self.close_connection = True
            return
        self.send_response_only(status)
        for name, value in {"Content-Length": "0", **headers}.items():
            self.send_header(name, value)
        self.end_headers()


@contextmanager
def receiving(certificate=None, client_ca=None):
    with Receiver() as receiver:
        if certificate:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=client_ca)
            context.load_cert_chain(*certificate)
            context.verify_mode = ssl.CERT_REQUIRED
            receiver.socket, receiver.scheme = context.wrap_socket(receiver.socket, server_side=True), "https"
        Thread(target=receiver.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield receiver
        finally:
            receiver.shutdown()


def drain(site, messages=(), code=0):
    """Run the daemon in this process, and return what a failure said."""
    site.publish(messages)
    try:
        asyncio.run(Runner(site.config).run(drain=True))
    except CustodyError as error:
        assert error.exit_code == code, error
        return str(error)
    assert code == 0
    return ""


def exported_lines(site):
    return run(site, "export").stdout_bytes.splitlines()


def lag_of(site, name):
    return next(each for each in ask(site, "followers")["followers"] if each["name"] == name)


def checks_of(site, code):
    found = ask(site, "test-sink", code=code)["checks"]
    return {each["name"]: each for each in found if each["name"].startswith("follower")}

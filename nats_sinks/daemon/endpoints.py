"""/metrics, /healthz and /readyz, on threads of their own, so that they answer while the daemon is stuck."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

from prometheus_client import CollectorRegistry, disable_created_metrics, generate_latest

from nats_sinks.common.strictjson import encode
from nats_sinks.config.model import MetricsConfig
from nats_sinks.daemon.health import READY, Health
from nats_sinks.errors import CustodyError


@contextmanager
def serving(config: MetricsConfig, registry: CollectorRegistry, health: Health) -> Iterator[None]:
    disable_created_metrics()  # type: ignore[no-untyped-call]

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            path, report = self.path.partition("?")[0], health.report()
            passes = {"/healthz": report["state"] != "stuck", "/readyz": report["state"] in READY}
            if path == "/metrics":
                self._answer(200, "text/plain; version=0.0.4; charset=utf-8", generate_latest(registry))
            elif path in passes:
                self._answer(200 if passes[path] else 503, "application/json", encode(report) + b"\n")
            else:
                self._answer(404, "text/plain", b"Try /metrics, /healthz or /readyz.\n")

        def _answer(self, code: int, content_type: str, body: bytes) -> None:
            self.send_response(code)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: Any) -> None: ...

    class Server(ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in config.address[0] else socket.AF_INET
        allow_reuse_address = daemon_threads = True

        def handle_error(self, request: Any, client_address: Any) -> None:
            """A scraper that hangs up is not worth a traceback."""

    try:
        server = Server(config.address, Handler)
    except OSError as error:
        advice = "Give each daemon its own metrics.listen, or set NATS_SINKS_METRICS_LISTEN"
        raise CustodyError(f"Cannot listen on {config.listen}: {error.strerror}. {advice}.") from None
    with server:
        threading.Thread(target=server.serve_forever, args=(0.2,), name="endpoints", daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()

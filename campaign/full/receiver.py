"""The far side of the `http` followers."""

import threading
from collections import defaultdict
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Receiver:
    def __init__(self, stack: ExitStack) -> None:
        self.received: defaultdict[str, set[bytes]] = defaultdict(set)
        """Lines, by the path that they were sent to."""
        self.refusing = False
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                size = int(self.headers["Content-Length"])
                body = self.rfile.read(size)
                if is_taken := len(body) == size and not receiver.refusing:
                    receiver.received[self.path.lstrip("/")].update(body.splitlines())
                self.send_response(200 if is_taken else 503)
                self.send_header("Content-Length", "0")
                self.end_headers()

            def log_message(self, format: str, *arguments: object) -> None: ...

        class Server(ThreadingHTTPServer):
            def handle_error(self, *arguments: object) -> None:
                """A daemon was killed in the middle of a request."""

        server = stack.enter_context(Server(("127.0.0.1", 0), Handler))
        self.port = server.server_port
        threading.Thread(target=server.serve_forever, daemon=True).start()
        stack.callback(server.shutdown)

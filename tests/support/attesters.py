"""A real witness, `litewitness`, and a real timestamp authority, `openssl ts` behind a small HTTP server."""

import os
import re
import shlex
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Event, Thread

from tests.operations.helpers import program, reserved_port, run
from tests.support.programs import torchwood
from tests.support.site import wait_for


class LiteWitness(ExitStack):
    def __init__(self, name="witness.example/w1"):
        super().__init__()
        self._programs, self._name = torchwood(), name
        # The path of an agent's socket must be short.
        self._directory = Path(tempfile.mkdtemp(prefix="witness-"))
        self.callback(shutil.rmtree, self._directory)
        self._address = self.enter_context(reserved_port())
        self.url = f"http://{self._address}"

    def __enter__(self):
        here = self._directory
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", here / "key")
        agent = subprocess.Popen([program("ssh-agent"), "-D", "-a", here / "agent"], stdout=subprocess.DEVNULL)
        self.enter_context(agent)
        self.callback(agent.terminate)
        wait_for((here / "agent").exists)
        run("ssh-add", here / "key", env=os.environ | {"SSH_AUTH_SOCK": str(here / "agent")})
        self.start()
        self.callback(self.stop)
        return self

    def start(self):
        here = self._directory
        fingerprint = run("ssh-keygen", "-lf", here / "key.pub").stdout.split()[1]
        options = ["-name", self._name, "-ssh-agent", here / "agent", "-listen", self._address, "-key", fingerprint]
        environment = os.environ | {"GODEBUG": "httpmuxgo121=0"}
        with (here / "log").open("wb") as log:
            self.process = subprocess.Popen(
                [self._programs / "litewitness", *options], cwd=here, env=environment, stdout=log, stderr=log
            )
        wait_for(self._listens)
        self.key = re.search(r'vkey="?([^\s"]+)', (here / "log").read_text())[1]

    def _listens(self):
        assert self.process.poll() is None, (self._directory / "log").read_text()
        host, port = self._address.split(":")
        with suppress(ConnectionError), socket.create_connection((host, int(port))):
            return True

    def stop(self):
        self.process.kill()
        self.process.wait()

    @property
    def setting(self):
        return {"url": self.url, "key": self.key}

    def enrol(self, printed):
        """Run what `nats-sink witnesses` printed. What the witness has already, it refuses."""
        for _, *arguments in filter(None, (shlex.split(line, comments=True) for line in printed.splitlines())):
            subprocess.run([self._programs / "witnessctl", *arguments], cwd=self._directory, capture_output=True)

    def forget(self):
        self.stop()
        for path in self._directory.glob("litewitness.db*"):
            path.unlink()
        self.start()


_SETTINGS = """
[tsa]
default_tsa = own
[own]
serial = serial
signer_cert = signer.pem
signer_key = signer.key
certs = middle.pem
signer_digest = sha256
default_policy = 1.2.3.4.1
digests = sha256
ess_cert_id_alg = sha256
"""


class Authority(HTTPServer):
    """`root` is its root certificate. Between that and its own is another, as with a public one."""

    def __init__(self, directory):
        super().__init__(("127.0.0.1", 0), _Handler)
        directory.mkdir()
        self.directory, self.root = directory, directory / "root.pem"
        self.url, self.requests, self._answers = f"http://127.0.0.1:{self.server_port}/tsa", 0, Event()
        self._answers.set()
        (directory / "settings").write_text(_SETTINGS)
        is_ca = "basicConstraints=critical,CA:true", "keyUsage=keyCertSign"
        self._certify("root", None, *is_ca)
        self._certify("middle", "root", *is_ca)
        self._certify("signer", "middle", "basicConstraints=CA:false", "extendedKeyUsage=critical,timeStamping")

    def _certify(self, name, issuer, *extensions):
        options = f"-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout {name}.key -out {name}.pem -days 2"
        options += f" -subj /CN={name}" + (f" -CA {issuer}.pem -CAkey {issuer}.key" if issuer else "")
        options += "".join(f" -addext {each}" for each in extensions)
        run("openssl", "req", "-x509", *options.split(), cwd=self.directory)

    def __enter__(self):
        Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def handle_error(self, *arguments):
        pass  # A daemon may have stopped meanwhile.

    def answer(self, query):
        self._answers.wait()
        self.requests += 1
        (self.directory / "query").write_bytes(query)
        run(
            "openssl", "ts", "-reply", "-config", "settings", "-queryfile", "query", "-out", "reply", cwd=self.directory
        )
        return (self.directory / "reply").read_bytes()

    @contextmanager
    def hanging(self):
        self._answers.clear()
        try:
            yield
        finally:
            self._answers.set()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        assert self.headers["Content-Type"] == "application/timestamp-query"
        answer = self.server.answer(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response_only(200)
        self.send_header("Content-Type", "application/timestamp-reply")
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

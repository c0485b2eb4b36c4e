import http.client
import json
import shutil
import socket
import subprocess
import sys
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.support.programs import unavailable
from tests.support.site import wait_for

ROOT = Path(__file__).resolve().parents[2]
DEPLOY = ROOT / "deploy"


def program(name):
    return shutil.which(name) or unavailable(f"needs {name} on PATH")


def run(name, *arguments, **options):
    done = subprocess.run([program(name), *arguments], capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@contextmanager
def reserved_port():
    """Bound but not listening: a server with SO_REUSEADDR can take it, and no other test is given it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{holder.getsockname()[1]}"


def get(address, path):
    with closing(http.client.HTTPConnection(address, timeout=20)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()


def samples(text):
    """By name without our prefix, and label values: `outcomes_total:stored`."""
    return {
        ":".join([sample.name.removeprefix("nats_sinks_"), *sample.labels.values()]): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def scrape(address):
    return samples(get(address, "/metrics")[1])


def wait_for_state(address, state):
    def report():
        with suppress(ConnectionError):
            found = json.loads(get(address, "/readyz")[1])
            return found["state"] == state and found

    return wait_for(report)


def probes(address):
    return get(address, "/healthz")[0], get(address, "/readyz")[0]


@contextmanager
def store_outage(site):
    """As if its disk were unmounted."""
    away = site.store.rename(site.directory / "away")
    yield
    away.rename(site.store)


def patched(code):
    """A command that runs `code` and then nats-sink."""
    return [sys.executable, "-c", f"{code}\nimport runpy\nrunpy.run_module('nats_sinks', run_name='__main__')"]


# Each write hangs for as long as there is a file `hang` beside the store.
HANGING_DISK = patched("""
import time
from pathlib import Path
from nats_sinks.daemon import health
from nats_sinks_file.log import FileLog
health.STORE_SLOW_SECONDS = health.STORE_STUCK_SECONDS = 0.5
write = FileLog.append
def hanging(log, batch):
    while Path(log.storage.describe()).with_name("hang").exists():
        time.sleep(0.02)
    return write(log, batch)
FileLog.append = hanging
""")

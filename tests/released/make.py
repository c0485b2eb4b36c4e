"""Writes the sample store of a new format version. Never rewrite an old one.

python -m tests.released.make v4
python -m tests.released.make v4-postgres [the nats-sink program of that release]
"""

import re
import shutil
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from nats_sinks.ledger.note import Signer
from nats_sinks.testing.server import NatsServer
from tests.released import tables
from tests.support import databases
from tests.support.site import COMMAND, message
from tests.support.stores import FileSite, SqlSite

SIGNER = Signer("nats-custody", bytes(range(32)))
SECTIONS = {
    "sink": {"idempotency": {"strategy": "message_id"}},
    "encryption": {
        "rules": [{"subject": "events.sealed", "key_id": "sample", "key_b64": "A" * 43 + "="}],
        "digest_key_b64": "E" * 43 + "=",
    },
}
MESSAGES = [
    message(b'{"n": 1.10}', id="plain", metadata={"track_id": "TRACK-9001"}),
    message(b'{"n": 1.10}', {"ce-id": "plain"}, metadata={"track_id": "TRACK-9001"}),
    message(b'{\r\n\t"pretty": true\n}\n'),
    message(b"\x00\xff", b"NATS/1.0\r\nCity: Troms\xf8\r\n\r\n", b"events.\xff"),
    message(b"text", metadata="{"),
    message(b"secret", subject="events.sealed"),
    message(
        b"replayed",
        metadata={"profile": "reading"}
        | dict.fromkeys(["source", "event_type"], "s")
        | {"timestamp": "2026-01-01T00:00:00Z", "value": 1},
    ),
    message(b"erased", subject="events.old"),
]
STATUSES = ["stored", "duplicate", "stored", "stored", "quarantined", "stored", "stored", "erased"]
# Every sample but `v1` has these too. Version 1 indexed neither the tenant nor the list.
LATER_MESSAGES = [
    message(b"of a tenant", metadata={"tenant": "beta"}),
    message(b"of two tracks", metadata={"track_id": ["9001", "9002"]}),
]
ERASED_ON_REQUEST = message(b"erased on request", subject="events.personal")


def use_sample_key(site):
    site.state.mkdir(exist_ok=True)
    (site.state / "signing.key").write_text(SIGNER.secret_text())
    site.configure(**SECTIONS)


def _fill(site, version):
    grounds = "--authority", "sample", "--reason", "sample"
    use_sample_key(site)
    site.configure(mission_metadata={"allowed_profiles": ["intake"]})
    site.drain(MESSAGES)
    site.configure(mission_metadata=None, retention={"rules": [{"subject": "events.old", "keep": "0s"}]})
    site.drain(LATER_MESSAGES if version == "v1" else [*LATER_MESSAGES, ERASED_ON_REQUEST])
    site.cli("quarantine replay")
    site.cli("hold add", "--subject", "events.sealed", *grounds)
    site.cli("hold add", "--field", "message_id", "--value", "plain", *grounds)
    if version != "v1":
        site.cli("hold add", "--where", "body.driver=D-17", *grounds)
        site.cli("erase", "--subject", "events.personal", "--before-expiry", "--yes", *grounds)
    site.cli("retention apply", "--yes")
    if version not in ("v1", "v2"):
        site.publish([message(b"lost")])
        site.api("STREAM.PURGE.EVENTS")
        site.drain()
        site.cli("accept-loss", *grounds)
        if isinstance(site, FileSite):
            site.configure(sink={"compression": "zstd"})
            site.cli("archive")


def _fill_with_a_run(site):
    """Returns a checkpoint from before the erasure."""
    use_sample_key(site)
    site.drain([MESSAGES[0], *[MESSAGES[-1]] * 600])
    checkpoint = site.cli("checkpoint").stdout
    site.drain([MESSAGES[-1]] * 600)
    site.configure(retention={"rules": [{"subject": "events.old", "keep": "0s"}]})
    site.cli("retention apply", "--yes")
    return checkpoint


def _keep_state(site, target):
    """Keep the files that name the store, with placeholders for its place."""
    for path in site.state.rglob("*.json"):
        text = path.read_text().replace(str(site.store), "{DIRECTORY}")
        if isinstance(site, SqlSite):
            text = text.replace(f":{site.database.port}/", ":{PORT}/").replace(site.table, "{T}")
        (kept := target / path.relative_to(site.directory)).parent.mkdir(parents=True, exist_ok=True)
        kept.write_text(text)


def make(target):
    version, _, kind = target.name.partition("-")
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server = stack.enter_context(NatsServer(scratch / "server"))
        if kind in ("postgres", "oracle"):
            site = SqlSite(server, scratch, stack.enter_context(getattr(databases, kind)()))
        else:
            site = FileSite(server, scratch)
        site.add_stream()
        checkpoint = _fill_with_a_run(site) if version == "runs" else _fill(site, version)
        target.mkdir()
        if isinstance(site, SqlSite):
            ddl = re.sub(r"^(--|GRANT).*\n", "", site.cli("ddl").stdout, flags=re.MULTILINE)
            (target / "tables.sql").write_text(ddl.strip().replace(site.table, "{T}") + "\n")
            (target / "rows.jsonl").write_text(tables.dump(site))
        else:
            shutil.copytree(site.store, target / "store", ignore=shutil.ignore_patterns("*.lock"))
        (target / "checkpoint").write_text(checkpoint or site.cli("checkpoint").stdout)
        site.cli("prove", "--message-id", "plain", "--output", target / "proof.json")
        _keep_state(site, target)


if __name__ == "__main__":
    COMMAND[:] = sys.argv[2:] or COMMAND
    make(Path(__file__).resolve().parent / sys.argv[1])

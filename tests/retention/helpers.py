"""Messages on `events.old` expire at once, and every part of them says `doomed`."""

import hashlib
import json

from nats_sinks.audit.retention import erasure
from nats_sinks.store.plugins import open_store
from tests.admission.helpers import add_profile, files_of
from tests.evidence.helpers import TABLES, ask, run
from tests.support.site import message
from tests.support.stores import SqlSite


def expire(site, subject="events.old.>"):
    site.configure(retention={"rules": [{"subject": subject, "keep": "0s"}]})


def doomed(count, start=0):
    return [
        message(
            b'{"text":"doomed-%d"}' % n,
            {"Nats-Sinks-Labels": "doomed"},
            "events.old.doomed",
            id=f"doomed-{n}",
            metadata={"track_id": f"doomed-{n}", "correlation": {"track_id": "doomed-link"}},
        )
        for n in range(start, start + count)
    ]


def apply(site, *arguments, code=0):
    return ask(site, "retention apply", "--yes", *arguments, code=code)


def hold(site, *scope):
    return ask(site, "hold add", *scope, "--authority", "Court", "--reason", "Inquiry")["id"]


def release(site, hold_id):
    return run(site, "hold release", hold_id, "--authority", "Court").stdout


def exported(site):
    return [json.loads(line) for line in run(site, "export").stdout.splitlines()]


def apply_directly(config):
    with open_store(config) as store:
        return erasure.apply(store)


def surviving(site):
    return sorted(each["stream_sequence"] for each in exported(site) if each["status"] != "erased")


def all_bytes(site):
    """Every name and byte of every file and row that we own."""
    files = files_of(site.store, site.state, site.directory / "artifacts")
    parts = [path.name.encode() + data for path, data in files.items()]
    for table in TABLES if isinstance(site, SqlSite) else ():
        parts += [repr(row).encode() for row in site.sql(f"SELECT * FROM {table}")]
    return b"\n".join(sorted(parts))


def keep_artifacts(site):
    add_profile(site, "blob", artifact={part: f"metadata.{part}" for part in ("name", "digest", "size")})
    site.configure(artifacts={"bucket": "bulk", "directory": "artifacts", "wait_seconds": 0})


def artifact_path(site, data):
    digest = hashlib.sha256(data).hexdigest()
    return site.directory / "artifacts/v1/sha256" / digest[:2] / digest


def manifest(site, data, subject="events.old.doomed"):
    """Puts its object in place, as the daemon would have."""
    (path := artifact_path(site, data)).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return message(subject=subject, metadata={"profile": "blob", "name": "x", "digest": path.name, "size": len(data)})

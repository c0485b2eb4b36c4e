import json

import zstandard

from tests.evidence.helpers import ask, run
from tests.support.site import message

GROUNDS = "--authority", "Records office", "--reason", "Request"


def go_cold(site, bucket, **settings):
    site.configure(sink={"cold": bucket.settings | {"local_for": "0s"} | settings})


def tracks(count, start=0):
    return [message(b'{"n":%d}' % n, metadata={"track_id": f"T-{n:05}"}) for n in range(start, start + count)]


def fill(site, *, segments=4, each=400):
    site.configure(sink={"segment_bytes": 1})
    site.write(*(tracks(each, site.sent + n * each) for n in range(segments)))


def local_copies(site):
    return sorted(site.store.glob("*.zst"))


def track(site, n, *arguments, code=0):
    return ask(site, "query-lineage", "--where", f"track_id=T-{n:05}", *arguments, code=code)["records"]


def erase(site, n, *arguments, code=0):
    return run(site, "erase", "--where", f"track_id=T-{n:05}", "--yes", *GROUNDS, *arguments, code=code)


def in_bucket(bucket):
    """The content of every version of every object."""
    found = []
    for version in bucket.versions():
        data = bucket.read(version)
        if version["Key"].endswith(".zst"):
            data = zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True).read()
        found.append(data)
    return b"".join(found)


def other_config(site, name, **sections):
    """The site's config with a directory of its own."""
    settings = site.settings | {"sink": site.settings["sink"] | {"directory": name} | sections.pop("sink", {})}
    (path := site.directory / f"{name}.json").write_text(json.dumps(settings | sections))
    return path

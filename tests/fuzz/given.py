"""Targets for what users and other programs give the product: addresses, selections, paging cursors and configs."""

import json
from contextlib import suppress
from functools import cache
from http.client import HTTPConnection
from urllib.parse import urlparse

from nats_sinks.audit.lineage import parse_after
from nats_sinks.audit.ordering import Position
from nats_sinks.config.base import redact_url
from nats_sinks.config.load import config_from
from nats_sinks.errors import ConfigError
from nats_sinks.followers.http import Endpoint, retry_after_seconds
from tests.audit.offline import OfflineSite, tracked
from tests.evidence.helpers import invoke, run
from tests.fuzz.kept import scratch
from tests.support.admit import MINIMAL
from tests.support.site import message


def _text(data):
    """As Python reads an argument or a variable."""
    return data.decode(errors="surrogateescape")


def _config(**sections):
    with suppress(ConfigError):
        return config_from(MINIMAL | sections)
    return None


def addresses(data):
    """An address is refused, or the code that connects can use it. Nothing connects here."""
    text = _text(data)
    if config := _config(nats=MINIMAL["nats"] | {"url": text}):
        for server in config.nats.servers:
            parts = urlparse(server)
            assert parts.hostname.encode("idna")
            assert parts.port != 0
            assert "@" not in redact_url(server).replace("**********@", "")
            if parts.scheme.startswith("ws"):
                assert all("!" <= each <= "~" for each in parts.path + parts.query)
        assert _config(nats=MINIMAL["nats"] | {"urls": config.nats.servers}).nats.servers == config.nats.servers
    if config := _config(followers={"web": {"type": "http", "url": text}}):
        connection: HTTPConnection = Endpoint("web", config.followers["web"]).prepare()
        assert connection.host.encode("idna")
    assert 0 <= retry_after_seconds(text, 0) <= 3600


@cache
def _site():
    site = OfflineSite(scratch("selecting/any").parent)
    site.write(tracked(3), [message(b"\xff", {"X-Kind": "a"}), message(b'{"a":{"b":[1,"c"]}}')])
    return site


_OPTIONS = "--where", "--field", "--value", "--subject", "--since", "--until", "--time", "--order", "--after"


def selections(data):
    """Each line is an option and its value. A query answers or fails with our own error."""
    with _site().open() as store:
        [log] = store.storage.logs()
    pairs = (line.partition(" ") for line in _text(data).replace("LOG", log).replace("\0", "").split("\n"))
    options = [f"{name}={value}" for name, _, value in pairs if name in _OPTIONS]
    for more in [], ["--scan", "--format", "json"]:
        run(_site(), "query-lineage", *options, *more, code=None)


def paging_cursors(data):
    """Only ValueError, and a position survives being printed."""
    with suppress(ValueError):
        after = parse_after(_text(data))
        assert not isinstance(after, Position) or str(parse_after(str(after))) == str(after)


def configs(data):
    """A config is shown, or refused as a fault of the config."""
    (path := scratch("config")).write_bytes(data)
    for command in "validate", "show-effective-config":
        result = invoke(command, path, code=None)
        assert result.exit_code in (0, 2), result.output


_SOURCES = {
    "nats": {"urls": ["ws://a:b@127.0.0.1:1/nats"], "stream": "A", "consumer": "c", "subject": "a.1"},
    "sources": [{"stream": "A", "consumer": "d", "filter_subjects": ["a.2.>"], "max_messages_per_second": 0.5}],
    "sink": {"type": "file", "directory": "store", "segment_seconds": 1.5},
    "stores": {"secret": {"type": "postgres", "dsn": "postgresql://u@127.0.0.1:1/d", "partition_days": 1}},
    "routes": [{"store": "secret", "classification": ["SECRET"], "subject": "a.*", "tenant": "t", "region": ["r"]}],
    "followers": {
        "standby": {"type": "file", "directory": "standby", "store": "secret"},
        "siem": {"type": "http", "url": "http://127.0.0.1:1/in", "token": "t", "timeout_seconds": 5},
        "gateways": {"type": "receipts", "subject": "receipts"},
    },
}
_COLD = b"""
[nats]
stream = "A"
consumer = "c"
inbox_prefix = "_INBOX_c"
api_prefix = "JS.owner.API"
[sink]
type = "file"
directory = "store"
[sink.cold]
url = "s3://bucket/prefix"
endpoint_url = "http://127.0.0.1:1"
local_for = "7d"
lock_for = "1y"
[[retention.rules]]
subject = "a.>"
keep = "7y"
[stores.other]
type = "file"
directory = "other"
[[routes]]
store = "other"
tenant = ["t"]
"""


def seeds():
    return {
        addresses: [
            *(b"nats://user:p%40ss@127.0.0.1:4222,tls://[::1]:4223", b"wss://token@localhost/a/b?c=d", b"localhost"),
            *(b"http://127.0.0.1:8080/in?key=1", b"120", b"Wed, 27 Jan 2027 00:53:20 GMT"),
        ],
        selections: [
            b"--where track_id=T-1\n--where status=stored\n--subject events.*\n--since 2023-11-14\n--time jetstream",
            b"--where body.a.b.*=1\n--where header.X-Kind=a\n--where metadata.track_id=T-2\n--until 15m",
            b"--field message_id\n--value m-1\n--value m-2\n--after LOG:2",
            b"--subject >\n--order newest\n--after newest.created.1700000003000000000@LOG:4",
            b"--subject >\n--after default=LOG:3",
        ],
        paging_cursors: [b"0001-9f3a1c2b7d4e:42", b"oldest.stored.-17@0001-9f3a1c2b7d4e:4", b"a=b:1,c=d:2"],
        configs: [json.dumps(_SOURCES).encode(), _COLD],
    }

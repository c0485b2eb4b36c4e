import re
import shutil
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from nats_sinks.common.times import parse_time
from tests.support.proxy import Proxy
from tests.support.site import numbered

WHO = "--authority", "Duty officer", "--reason", "The limit was too low"
_COUNTS = "stored", "duplicate", "quarantined", "pending", "missing", "possibly_missing", "passed_over", "accepted"


def check(site, *arguments, code=0, **expected):
    """Run `coverage`. Counts that are not named must be 0."""
    result = site.json("coverage", *arguments, code=code)
    assert {name: result[name] for name in _COUNTS if result[name]} == expected, result
    assert result["ok"] is (code == 0)
    return result


def accept(site, *arguments):
    return site.json("accept-loss", *WHO, *arguments)["losses"]


def spans(losses):
    return [(loss["sequences"], loss["exact"]) for loss in losses]


def in_gaps(site):
    return [n for gap in site.notices("gap") for first, last in gap["sequences"] for n in range(first, last + 1)]


def others(count):
    return numbered(count, subject="events.other")


def lose(site, count):
    site.publish(numbered(count))
    site.api("STREAM.PURGE.EVENTS")


def now():
    """The time as a flag takes it."""
    return datetime.now(UTC).isoformat()


def replace_tree(source, target):
    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree(source, target)


def copy_on_server(site, source, target):
    site.server.stop()
    replace_tree(source, target)
    site.server.start()


class Backup:
    """Of a file store or of a database's tables, together with the state directory."""

    def __init__(self, site):
        self._site, self._copies = site, site.directory / "backup"
        self._directories = [each for each in (site.store, site.state) if each.exists()]
        for each in self._directories:
            replace_tree(each, self._copies / each.name)

    def restore(self, first_lost):
        """`first_lost` is the sequence of the first record that was stored after the backup."""
        if not self._site.store.exists():
            self._site.truncate(first_lost)
        for each in self._directories:
            replace_tree(self._copies / each.name, each)


def store_behind_consumer(site, kept, lost):
    """Store both lists, and restore the store and the state to before the second."""
    site.drain(kept)
    backup = Backup(site)
    site.drain(lost)
    backup.restore(len(kept) + 1)


class SteppedClock(Proxy):
    """Shows the daemon a server whose clock went back an hour at `step`.

    Go reads the clock without libc, so libfaketime cannot do this to nats-server. Each time keeps its length.
    """

    _stepped_at_ns = 2**63
    _IN_REPLY = re.compile(rb"(?<=\.)\d{19}(?=\.)")
    _IN_JSON = re.compile(rb"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)([.\d]*Z)")

    def step(self):
        self._stepped_at_ns = time.time_ns()

    def _number(self, match):
        at_ns = int(match[0])
        return b"%d" % (at_ns - 3600 * 10**9) if at_ns >= self._stepped_at_ns else match[0]

    def _text(self, match):
        if match[0] < b"2000" or parse_time(match[0].decode()) < self._stepped_at_ns:
            return match[0]
        return (datetime.fromisoformat(match[1].decode()) - timedelta(hours=1)).isoformat().encode() + match[2]

    def _pass_replies(self, connection):
        with suppress(OSError), connection.server.makefile("rb") as lines:
            for line in lines:
                connection.client.sendall(self._IN_JSON.sub(self._text, self._IN_REPLY.sub(self._number, line)))
        connection.cut()

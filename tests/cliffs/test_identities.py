"""A backlog of messages with identities does not lock readers out of a file store's index."""

import sqlite3
from contextlib import closing
from hashlib import sha256

from msgspec.structs import replace

from tests.support.site import message


def test_the_index_is_open_to_readers_after_every_batch(offline):
    [model] = offline.admit([message()])

    def record(number):
        # Many for each record, so that their tree soon outgrows the writer's cache.
        identities = tuple(sha256(b"%d %d" % (number, part)).hexdigest() for part in range(50))
        return replace(model, stream_sequence=number, identities=identities, content=identities[0])

    with offline.started() as store:
        for first in range(1, 2000, 80):
            store.write_batch([record(number) for number in range(first, first + 80)])
            (path,) = offline.store.glob("*.index.sqlite")
            with closing(sqlite3.connect(path, timeout=0)) as db:
                assert db.execute("SELECT count(*) FROM progress").fetchone() == (1,)
    assert path.stat().st_size > 12 * 2**20

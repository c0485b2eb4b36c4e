"""Twelve messages in batches of three, so message n is entry n + 1. A file store has a segment for each batch."""

import shutil
from contextlib import suppress

import pytest

from nats_sinks.errors import CustodyError
from nats_sinks.ledger.tree import leaf_hashes
from nats_sinks.records.record import Ref, Tombstone, decode_entry, delivery_id
from nats_sinks.store.log import Erasure
from nats_sinks.store.plugins import open_store
from nats_sinks.store.receipts import Item, receipt_for
from nats_sinks.store.state import State
from nats_sinks_file import appender, index
from tests.audit.offline import tracked
from tests.evidence.helpers import TABLES, as_outsider, ask, backed_up, run, save, write
from tests.support.site import message, numbered
from tests.support.stores import SqlSite


def forger(site):
    """The config of one who can write to the store, and has a key of their own."""
    shutil.rmtree(state := site.directory / "forger", ignore_errors=True)
    ours = {"state_directory": str(site.state), "trusted_keys": None}
    site.configure(ledger={"state_directory": str(state), "trusted_keys": run(site, "keys show").stdout.split()})
    config = site.config
    site.configure(ledger=ours)
    State(config.ledger).ensure_signer()
    return config


def entomb(config, place, receipt=None):
    """Erase an entry. It points at the entry `receipt`, or else at a receipt signed under `config`."""
    with open_store(config) as store, store.log.maintenance():
        log = store.storage.logs()[0]
        record = decode_entry(line := store.log.reader().line(Ref(log, place)))
        tombstone = Tombstone(place, "erased", *delivery_id(record), False, leaf_hashes([line])[0], Ref(log, receipt))
        if receipt is None:
            [tombstone.receipt] = store.log.add_notices([receipt_for(log, [Item.of(tombstone)], rules=[])])
        store.log.erase(log, [Erasure(record, tombstone)])


def borrow_a_receipt(site):
    entomb(site.config, 5)
    run(site, "verify")
    entomb(site.config, 6, receipt=14)


def reorder(site):
    if isinstance(site, SqlSite):
        for old, new in (5, 99), (6, 5), (99, 6):
            site.sql(f"UPDATE {{T}} SET LOG_INDEX = {new} WHERE LOG_INDEX = {old}")
    else:
        first, second, *rest = site.segments()[2].read_bytes().splitlines(keepends=True)
        site.segments()[2].write_bytes(b"".join([second, first, *rest]))


def insert(site):
    site.insert(5, 77)
    if not isinstance(site, SqlSite):  # Into the middle: at the end it would be a torn tail.
        *lines, forged = site.segments()[-1].read_bytes().splitlines(keepends=True)
        site.segments()[-1].write_bytes(b"".join(lines))
        site.segments()[2].write_bytes(forged + site.segments()[2].read_bytes())


def sign_again(site):
    site.truncate(10)
    write(forger(site), [message(b"forged")] * 3, 10)


def remove_a_segment(site):
    if isinstance(site, SqlSite):
        site.sql("DELETE FROM {T} WHERE LOG_INDEX BETWEEN 5 AND 7")
        site.sql("DELETE FROM {T}_COMMITS WHERE FIRST_INDEX = 5")
    else:
        site.segments()[2].unlink()


def remove_the_log(site):
    for table in TABLES if isinstance(site, SqlSite) else ():
        site.sql(f"DELETE FROM {table} WHERE LOG_ID LIKE '0001%'")
    for path in site.store.glob("0001*"):
        path.unlink()


HARMS = {
    "edit": (lambda site: site.edit(5, b'{"n":5}', b'{"n":6}'), "entry 6: edited"),
    "edit in the last batch": (lambda site: site.edit(12, b'{"n":12}', b'{"n":13}'), "entry 13: edited"),
    "delete": (lambda site: site.delete(5), "entry 6: removed"),
    "insert": (insert, "added|belongs to no log"),
    "reorder": (reorder, "out of order"),
    "truncate": (lambda site: site.truncate(10), "though it had 14"),
    "tombstone": (lambda site: entomb(site.config, 6, receipt=0), "entry 6: erased without a receipt"),
    "tombstone with another's receipt": (borrow_a_receipt, "entry 6: erased without a receipt"),
    "tombstone with a forged receipt": (lambda site: entomb(forger(site), 6), "not a trusted key"),
    "another key": (sign_again, "not a trusted key"),
    "segment removed": (remove_a_segment, "entries 5-7: removed"),
    "log removed": (remove_the_log, "it is missing"),
}


def test_each_harm_is_named_before_and_after_a_restart_and_stops_retention(any_site, monkeypatch):
    site = any_site
    monkeypatch.setattr(appender.Appender, "is_full", lambda self: self._size > 0)
    write(site.config, tracked(12))
    site.configure(retention={"rules": [{"keep": "0s"}]})
    evidence = "--key", save(site, "key", "keys show"), "--checkpoint", save(site, "kept", "checkpoint")
    restore = backed_up(site)
    for name, (harm, words) in HARMS.items():
        harm(site)
        said = [run(site, "verify", code=1).stdout]
        with suppress(CustodyError):
            write(site.config, tracked(1, 13), 13)
        with as_outsider(site):
            said.append(run(site, "verify", *evidence, code=1).stdout)
        assert all(any(each in text for each in words.split("|")) for text in said), (name, said)
        refusal = run(site, "retention apply", "--yes", "--accept-damage", code=1).stderr
        assert "Nothing was erased" in refusal or "holds no log" in refusal, name
        restore()
    assert ask(site, "verify", *evidence)["records"] == 12


def test_a_daemon_goes_on_after_old_damage_without_hiding_it_and_stops_at_a_rollback(any_site):
    any_site.configure(delivery={"batch_size": 2})
    any_site.drain(numbered(6))
    any_site.edit(1, b'{"n":0}', b'{"n":9}')
    any_site.drain(numbered(1, 6))
    assert [fault["what"] for fault in ask(any_site, "verify", code=1)["faults"]] == ["edited"]
    any_site.truncate(7)
    assert "recover" in any_site.drain(code=1).stderr
    assert "though it had" in run(any_site, "verify", code=1).stdout
    refused = run(any_site, "checkpoint", code=1)
    assert "rolled back" in refused.stderr and not refused.stdout


def test_a_removed_log_shows_though_another_is_whole(postgres_site):
    site = postgres_site
    write(site.config, tracked(3))
    with open_store(site.config) as worker:
        worker.start()
        write(site.config, tracked(3, 4), 4)
    evidence = "--key", save(site, "key", "keys show"), "--checkpoint", save(site, "kept", "checkpoint")
    assert ask(site, "verify", *evidence)["checkpoints_matched"] == 2
    remove_the_log(site)
    with as_outsider(site):
        assert "it is missing" in run(site, "verify", *evidence, code=1).stdout


def test_an_appended_record_is_still_mentioned_once_a_restart_has_moved_it_aside(site):
    write(site.config, tracked(3))
    site.insert(2, 77)
    write(site.config, [])
    assert ask(site, "verify")["records"] == 3
    assert "set-aside" in run(site, "verify").stdout


def test_a_forged_tombstone_gets_no_proof(site):
    write(site.config, tracked(3))
    entomb(site.config, 3, receipt=0)
    log = ask(site, "checkpoint")["checkpoints"][0]["log"]
    assert "no receipt" in run(site, "prove", "--record", f"{log}:3", code=1).stderr


@pytest.mark.parametrize("hidden", ["m-2", index.notice_key("hold")])
def test_an_index_that_hides_a_record_or_a_hold_fails_verify_and_stops_retention(site, monkeypatch, hidden):
    site.configure(retention={"rules": [{"keep": "0s"}]})
    with monkeypatch.context() as patch:
        post = index.post

        def post_without(buckets, block, keys, messages):
            post(buckets, block, [each.replace(hidden, "") for each in keys], messages)

        patch.setattr(index, "post", post_without)
        write(site.config, tracked(3))
        run(site, "hold add", "--subject", ">", "--authority", "Court", "--reason", "Inquiry")
    assert "lacks 1 postings" in run(site, "verify", code=1).stdout
    assert "Nothing was erased" in run(site, "retention apply", "--yes", code=1).stderr
    run(site, "recover")
    assert ask(site, "retention apply", "--yes")["held"] == 3

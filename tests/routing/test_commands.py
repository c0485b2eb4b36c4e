"""Every command but the daemon's, over several stores and sources."""

import json
import shutil

import pytest
from click.testing import CliRunner

from nats_sinks import open_store, query_lineage, read_records
from nats_sinks.audit.retention.book import Book
from nats_sinks.audit.retention.plan import Fate, Judge, Request
from nats_sinks.audit.selection import Selection
from nats_sinks.cli.main import main
from nats_sinks.errors import CustodyError
from tests.routing.test_daemon import add_secret_store, drain, marked, with_lists
from tests.support.site import message

WHY = "--authority", "Court", "--reason", "Case 7"


@pytest.fixture(autouse=True)
def no_sampling(monkeypatch):
    monkeypatch.setattr("nats_sinks.audit.status._SAMPLE_SECONDS", 0)


def run(site, command, *arguments, code=0):
    result = CliRunner().invoke(main, [*command.split(), str(site.path), *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def answer(site, command, *arguments, code=0):
    return json.loads(run(site, command, *arguments, "--format", "json", code=code).stdout)


def tracked(classification, count=1, track="T"):
    return marked(classification, count, metadata={"track_id": track})


@pytest.fixture
def two(site):
    """Sequences 1, 2, 5 and 6 are in `default`, and 3, 4, 7 and 8 in `secret`. 9 is quarantined there."""
    add_secret_store(site)
    for classification in "PUBLIC", "SECRET", "PUBLIC", "SECRET":
        drain(site, tracked(classification, 2))
    drain(site, marked("SECRET", metadata='{"track_id":'))
    return site


def pages(site, *arguments, after=None, code=0):
    while True:
        more = ["--after", after] if after else []
        page = answer(site, "query-lineage", "--where", "track_id=T", "--limit", 3, *arguments, *more, code=code)
        yield page
        if not (after := page["next"]):
            return


def places(found):
    return [(each["stream_sequence"], each["store"]) for page in found for each in page["records"]]


def test_reading_covers_all_stores_and_names_each(two, tmp_path):
    everything = [(n, "secret" if n in (3, 4, 7, 8) else "default") for n in range(1, 9)]
    assert places(pages(two)) == places(pages(two, "--scan")) == everything
    assert places(pages(two, "--store", "secret")) == [each for each in everything if each[1] == "secret"]
    first = next(pages(two))
    assert places(pages(two, after=first["records"][-1]["record"])) == everything[3:]
    with open_store(two.config) as store:
        assert places([query_lineage(store, "track_id", "T", after=first["next"])]) == everything[3:]
    assert "no store" in run(two, "query-lineage", "--subject", ">", "--after", "x" + first["next"], code=2).stderr
    assert "default, secret" in run(two, "export", "--store", "secrte", code=2).stderr
    assert [len(run(two, "export", *each).stdout.splitlines()) for each in ([], ["--store", "Default"])] == [9, 4]
    assert [each["store"] for each in answer(two, "quarantine list")["records"]] == ["secret"]
    assert answer(two, "quarantine show", 9)["store"] == "secret"
    assert answer(two, "quarantine replay")["stores"]["secret"]["quarantined"] == 1
    assert answer(two, "trace", "--record", first["records"][2]["record"])["roots"][0]["store"] == "secret"
    run(two, "prove", "--where", "track_id=T", "-o", tmp_path / "proof")
    checked = CliRunner().invoke(
        main, ["verify-proof", str(tmp_path / "proof"), "--key", str(two.state / "signing.pub")]
    )
    assert checked.exit_code == 0, checked.output
    assert "Nothing is missing" in run(two, "report", "-o", tmp_path / "report.html").stdout
    for arguments, stored in ([], 8), (["--store", "secret"], 4), (["--since", "1h"], 8):
        found = answer(two, "coverage", *arguments)
        assert (found["stored"], found["quarantined"], found["missing"], found["passed_over"]) == (stored, 1, 0, 0)
        assert found["missing_is_exact"]
    status = answer(two, "status")
    assert [each["counts"]["stored"] for each in (status, *status["stores"])] == [8, 4, 4]
    assert "secret: " in run(two, "status").stdout
    assert answer(two, "status", "--store", "secret")["losses"]["missing"] == 0


def test_pages_neither_skip_nor_repeat_when_a_store_is_away_for_one(two):
    first = next(pages(two))
    (two.directory / "secret").rename(two.directory / "away")
    second = answer(two, "query-lineage", "--where", "track_id=T", "--limit", 1, "--after", first["next"], code=1)
    (two.directory / "away").rename(two.directory / "secret")
    assert [n for n, _ in places([first, second, *pages(two, after=second["next"])])] == [1, 2, 3, 5, 4, 6, 7, 8]


def test_a_store_out_of_reach_is_named_and_hides_no_other(two, tmp_path):
    (two.directory / "secret").rename(two.directory / "away")
    for command, *arguments in [
        ["export"],
        ["checkpoint"],
        ["quarantine list"],
        ["quarantine show", 9],
        ["coverage"],
        ["status"],
        ["verify"],
        ["retention plan"],
        ["hold list"],
        ["recover", "--accept"],
        ["report", "-o", tmp_path / "report.html"],
    ]:
        assert "Store secret" in run(two, command, *arguments, code=1).stderr, command
    assert len(run(two, "export", code=1).stdout.splitlines()) == 4
    coverage = answer(two, "coverage", code=1)
    assert (coverage["ok"], coverage["stored"], coverage["losses"]) == (False, 4, [])
    assert not answer(two, "coverage", "--store", "default", code=1)["ok"]
    run(two, "accept-loss", *WHY, code=1)
    verified = answer(two, "verify", code=1)
    assert [each["ok"] for each in (verified, *verified["stores"].values())] == [False, True, False]
    found = []
    with pytest.raises(CustodyError, match="Store secret"):
        found += read_records(two.config)
    assert len(found) == 4
    refused = run(two, "erase", "--subject", ">", "--store", "default", "--yes", *WHY, code=1)
    assert "another store may have holds" in refused.stderr
    hold = answer(two, "hold add", "--where", "track_id=T", *WHY, code=1)
    assert not (two.directory / "secret").exists()
    (two.directory / "away").rename(two.directory / "secret")
    assert answer(two, "erase", "--where", "track_id=T", "--yes", *WHY, code=1)["erased"] == 0
    assert [each["id"] for each in two.notices("hold")] == [hold["id"]] * 2


def test_a_store_that_the_config_leaves_out_is_no_loss_and_its_holds_still_hold(two):
    two.store.rename(two.directory / "away")
    run(two, "hold add", "--where", "track_id=T", *WHY, code=1)
    (two.directory / "away").rename(two.store)
    two.api("STREAM.PURGE.EVENTS")
    with_lists(two, routes=[], stores={})
    found = answer(two, "coverage", code=1)
    assert not found["losses"] and "lacks the store `secret`" in found["unchecked"][0]
    run(two, "accept-loss", *WHY, code=1)
    assert answer(two, "erase", "--subject", ">", "--yes", *WHY, code=1)["held"] == 4


def test_each_checkpoint_is_checked_in_its_own_store(two, tmp_path):
    shutil.copytree(two.directory / "secret", tmp_path / "backup")
    drain(two, tracked("SECRET"))
    (saved := tmp_path / "saved").write_text(run(two, "checkpoint").stdout)
    assert answer(two, "verify", "--checkpoint", saved)["checkpoints_matched"] == 2
    assert answer(two, "verify", "--checkpoint", saved, "--store", "secret")["checkpoints_matched"] == 1
    assert answer(two, "verify", "--incremental")["records"] == 10
    (foreign := tmp_path / "foreign").write_text(saved.read_text().replace("0001-", "0009-", 1))
    assert "no store of the config has it" in answer(two, "verify", "--checkpoint", foreign, code=1)["errors"][0]
    run(two, "verify", "--checkpoint", foreign, "--store", "secret", code=1)
    run(two, "report", "--checkpoint", foreign, "-o", tmp_path / "report.html", code=1)

    shutil.rmtree(two.directory / "secret")
    shutil.copytree(tmp_path / "backup", two.directory / "secret")
    faults = answer(two, "verify", "--checkpoint", saved, code=1)["faults"]
    assert {each["store"] for each in faults} == {"secret"}
    run(two, "recover", "--accept")
    drain(two)
    assert answer(two, "coverage")["stored"] == 9
    assert [each.get("replaces") for each in two.notices("discontinuity")] == [None]
    erase = "--subject", ">", "--store", "default", "--yes", *WHY
    assert "hold review" in run(two, "erase", *erase, code=1).stderr
    run(two, "hold review", *WHY)
    assert answer(two, "erase", *erase)["erased"] == 4


def test_a_hold_is_for_every_store_also_a_later_one(site):
    drain(site, tracked("PUBLIC"))
    early = answer(site, "hold add", "--where", "track_id=T", *WHY)["id"]
    run(site, "hold add", "--where", "track_id=U", "--store", "default", *WHY)
    add_secret_store(site)
    drain(site, [each for track in "TUVW" for marking in ("PUBLIC", "SECRET") for each in tracked(marking, 1, track)])
    late = answer(site, "hold add", "--where", "track_id=V", *WHY)
    assert (late["records"], late["stores"]) == (2, ["default", "secret"])
    listed = [(each["records"], each["stores"]) for each in answer(site, "hold list")["holds"]]
    assert listed == [(3, ["default", "secret"]), (1, ["default"]), (2, ["default", "secret"])]

    names = [each["record"] for each in answer(site, "query-lineage", "--where", "track_id=W")["records"]]
    run(site, "erase", "--record", names[0], "--record", "0001-000000000000:1", "--yes", *WHY, code=1)
    assert len(answer(site, "erase", "--record", names[0], "--yes", *WHY)["stores"]) == 1
    site.configure(retention={"rules": [{"subject": ">", "keep": "1s"}]})
    erase = "--subject", ">", "--before-expiry", *WHY
    assert answer(site, "erase", *erase, code=2)["to_erase"] == 2
    done = answer(site, "erase", *erase, "--yes", code=1)
    assert (done["erased"], done["held"]) == (2, 6)
    assert run(site, "hold release", early, *WHY).stdout == f"Released {early} in default, secret.\n"
    run(site, "hold release", "hold-00000000", *WHY, code=1)
    assert (
        answer(site, "retention apply", "--yes")["erased"] + answer(site, "erase", *erase, "--yes", code=1)["erased"]
        == 3
    )
    assert answer(site, "verify")["erased"] == 6


def test_stores_are_copied_and_archived_one_by_one(two, tmp_path):
    def place(name):
        return {"type": "file", "directory": str(tmp_path / name)}

    (target := tmp_path / "target.json").write_text(
        json.dumps(two.settings | {"sink": place("a"), "stores": {}, "routes": []})
    )
    assert "no store named secret" in run(two, "copy", target, code=2).stderr
    target.write_text(json.dumps(two.settings | {"sink": place("a"), "stores": {"secret": place("b")}}))
    assert run(two, "copy", target).stdout.count("is a replica of") == 2
    two.configure(followers={"standby": place("b") | {"store": "secret"}})
    assert answer(two, "verify", "--store", "standby")["records"] == 5
    assert answer(two, "coverage", "--store", "standby")["stored"] == 4
    for command, *arguments in ["recover", "--moved"], ["erase", "--subject", ">", "--yes", *WHY], ["archive"]:
        assert "only read" in run(two, command, *arguments, "--store", "standby", code=2).stderr
    run(two, "archive", code=2)
    two.configure(stores={"secret": two.settings["stores"]["secret"] | {"compression": "zstd"}})
    assert answer(two, "archive")["segments"] == 1
    two.configure(stores={"table": {"type": "postgres", "dsn": "postgresql://127.0.0.1:1/none", "table": "GUARDED"}})
    assert "guarded" in run(two, "ddl").stdout.lower()
    run(two, "ddl", "--store", "secret", code=2)
    assert "Store table" in run(two, "export", code=1).stderr


def test_every_source_is_accounted_for(site):
    site.add_stream("OTHER", ["other.>", "mission.>"])
    site.add_dlq()
    add_secret_store(site)
    site.configure(nats={"subject": "events.a"})
    sources = [{"stream": "EVENTS", "consumer": "b", "subject": "events.b"}, {"stream": "OTHER", "consumer": "other"}]
    with_lists(site, sources=sources)
    subjects = "events.a", "events.b", "events.c", "other.a"
    drain(
        site, [each for subject in subjects for kind in ("PUBLIC", "SECRET") for each in marked(kind, subject=subject)]
    )
    site.publish(marked("PUBLIC", 3, subject="other.a") + marked("PUBLIC", subject="events.b"))
    site.api("STREAM.MSG.DELETE.OTHER", {"seq": 4})
    found = answer(site, "coverage", code=1)
    counts = [[each[name] for name in ("stored", "pending", "missing", "filtered_out")] for each in found["streams"]]
    assert counts == [[4, 1, 0, 2], [2, 2, 1, 0]] and not found["notes"]
    each = answer(site, "status", code=1)["sources"]
    assert [(one["backlog"], one["losses"]["missing"]) for one in each] == [(0, 0), (1, 0), (2, 1)]
    assert each[0]["lag_seconds"] == 0 <= each[2]["lag_seconds"] < 120
    assert "OTHER/other: backlog 2" in run(site, "status", code=1).stdout
    assert len(answer(site, "accept-loss", *WHY, "--store", "default")["losses"]) == 1
    drain(site)
    assert answer(site, "coverage")["accepted"] == 1

    event = "--subject", "other.a", "-H", "Nats-Sinks-Classification: secret"
    assert "It would be stored in secret." in run(site, "check-event", *event).stdout
    assert answer(site, "check-event", *event)["sources"] == ["OTHER/other"]
    assert not run(site, "synth", "--count", 1).stderr


def test_a_reject_of_any_source_is_kept_until_its_letter_is_out(site):
    site.add_stream("OTHER", ["other.>"])
    site.add_dlq()
    with_lists(site, sources=[{"stream": "OTHER", "consumer": "other"}])
    drain(site, [message(subject=subject, metadata="{") for subject in ("events.a", "other.a")])
    with open_store(site.config) as store, store.reader() as reader:
        book = Book(None)
        request = Request(Selection(subjects=(">",)), frozenset(), "Court", "Case 7")
        for fate in Fate.WAITING, Fate.ERASE:
            assert [each.fate for each in Judge(site.config, reader, book, request).judge_all()] == [fate] * 2
            book.look_up_letters(reader, site.config)

import json
import threading
import time
from hashlib import sha256

from nats_sinks.followers import chunks
from tests.consumer.credentials import self_signed
from tests.evidence.helpers import ask, backed_up, run, write
from tests.followers.helpers import checks_of, drain, exported_lines, lag_of, receiving
from tests.operations.helpers import reserved_port, scrape
from tests.retention.helpers import apply, doomed, expire, surviving
from tests.support.site import message, numbered, wait_for


def test_every_line_arrives_once_in_bounded_chunks_until_the_address_changes(site, receiver):
    drain(site, [*numbered(1200), *[message(b"x" * 600_000)] * 2, message(metadata="{")])
    drain(site, numbered(1, 1200))
    assert receiver.lines() == exported_lines(site) and len(receiver.lines()) == 1204
    for request in receiver.requests:
        assert request.body.count(b"\n") <= 1000 and len(request.body) <= 2**20
        assert request.headers["Content-Type"] == "application/x-ndjson"
        assert request.headers["Idempotency-Key"] == sha256(request.body).hexdigest()
        assert request.headers["Nats-Sinks-Log"] == site.segments()[0].name.partition(".")[0]
    assert "siem (http): up to date" in run(site, "status").stdout
    site.configure(followers={"siem": {"type": "http", "url": receiver.url + "/other"}})
    drain(site)
    assert len(receiver.lines()) == 2 * 1204


def test_faults_are_retried_with_the_same_key_and_no_redirect_is_followed(site, receiver):
    moved = {"Location": receiver.url + "/moved"}
    answers = [(429, {"Retry-After": "1"}), (307, moved), (401, {}), (404, {}), (409, {}), (None, {}), (500, {})]
    site.configure(delivery={"retry_backoff_max_ms": 10})
    receiver.answer = lambda body: answers.pop(0) if answers else (204, {})
    drain(site, numbered(5))
    first, second, *_ = tries = receiver.requests[:8]
    assert second.at - first.at >= 1
    assert {(each.path, each.body) for each in tries} == {("/ingest", first.body)}
    assert receiver.sequences() == [1, 2, 3, 4, 5] and lag_of(site, "siem")["refused"] == 0


def test_a_refused_record_is_isolated_listed_and_passed(site, receiver):
    def answer(body):
        return (422 if b"poison" in body else 413 if body.count(b"\n") > 8 else 204), {}

    receiver.answer = answer
    drain(site, [message(b'"poison"' if n in (1, 17, 18) else b"{}") for n in range(1, 31)])
    assert receiver.sequences() == [n for n in range(1, 31) if n not in (1, 17, 18)]
    (listed,) = site.state.glob("followers/siem/*.refused.jsonl")
    with listed.open("ab") as file:
        file.write(b'{"schema":"torn by a cra')
    next(site.state.glob("followers/siem/*.json")).unlink()
    drain(site)
    refusals = ask(site, "followers")["refusals"]
    assert [(each["stream_sequence"], each["why"]) for each in refusals] == [
        (n, "HTTP status 422") for n in (1, 17, 18)
    ]
    assert refusals[0]["record"] in run(site, "followers").stdout and b"poison" not in listed.read_bytes()
    assert "3 refused" in run(site, "status").stdout


def test_tls_a_client_certificate_and_secrets_that_are_never_shown(site, impatient, caplog):
    ours, theirs = self_signed(site.directory, "client"), self_signed(site.directory, "server")
    (token := site.directory / "token.txt").write_text("hidden-token\n")
    with receiving(theirs, client_ca=ours[0]) as receiver:
        siem = {"type": "http", "url": f"{receiver.url}/hidden-path?key=hidden-query", "token_file": str(token)}
        site.configure(followers={"siem": siem})
        said = drain(site, numbered(1), code=1) + checks_of(site, code=1)["follower siem"]["detail"]
        assert said.count("CERTIFICATE_VERIFY_FAILED") == 2
        siem["tls_ca_file"] = theirs[0]
        site.configure(followers={"siem": siem})
        said += drain(site, code=1)
        siem |= {"tls_cert_file": ours[0], "tls_key_file": ours[1]}
        site.configure(followers={"siem": siem})
        assert checks_of(site, code=0)["follower siem"]["ok"] and receiver.requests == []
        drain(site)
        site.configure(followers={"siem": siem | {"token_header": "X-Api-Key"}})
        drain(site, numbered(1))
        bearer, named = receiver.requests
        assert bearer.path == "/ingest/hidden-path?key=hidden-query"
        assert bearer.headers["Authorization"] == "Bearer hidden-token"
        assert named.headers["X-Api-Key"] == "hidden-token" and "Authorization" not in named.headers
        token.write_text("hidden-token\nX-Other: 1")
        said += drain(site, numbered(1), code=1) + run(site, "validate", code=2).output
    kept = b"".join(path.read_bytes() for path in site.state.glob("followers/siem/*")).decode()
    assert "hidden" not in said + caplog.text + kept + run(site, "status").output


def test_retention_and_erase_wait_for_a_follower_that_is_down(site, receiver, impatient):
    expire(site)
    drain(site, doomed(2))
    receiver.answer = lambda body: (503, {})
    assert "the follower siem stays behind" in drain(site, doomed(3, 2), code=1)
    lag = lag_of(site, "siem")
    assert lag["lag_entries"] >= 3 and ask(site, "status")["followers"][0]["lag_entries"] == lag["lag_entries"]
    result = apply(site)
    assert (result["erased"], result["waiting"], surviving(site)) == (2, 3, [3, 4, 5])
    assert "the follower siem" in result["copies_outside"][0]["where"]
    request = "--where", "message_id=doomed-4", "--authority", "Court", "--reason", "Asked", "--yes"
    assert "until every follower has them" in run(site, "erase", *request, code=1).output
    receiver.answer = lambda body: (204, {})
    drain(site)
    assert apply(site)["erased"] == 3 and receiver.sequences() == [1, 2, 3, 4, 5]


def test_each_store_has_its_own_followers(site, receiver, impatient):
    site.settings["routes"] = [{"store": "old", "subject": "events.old.>"}]
    site.configure(
        stores={"old": {"type": "file", "directory": "old"}},
        followers={"siem": {"type": "http", "url": receiver.url, "store": "old"}},
    )
    drain(site, [*numbered(2), *doomed(1)])
    assert receiver.sequences() == [3]
    receiver.answer = lambda body: (503, {})
    drain(site, [*numbered(1), *doomed(1, 1)], code=1)
    expire(site, "events.>")
    plan = ask(site, "retention plan")
    assert (plan["expired"], plan["waiting"]) == (4, 1)


def test_a_log_that_was_restored_under_a_later_cursor_is_delivered_anew(site, receiver):
    write(site.config, numbered(2))
    restore = backed_up(site)
    write(site.config, numbered(4, 2), start=3)
    drain(site)
    cursors = (site.state / "followers").rename(site.directory / "cursors")
    restore()
    cursors.rename(site.state / "followers")
    site.api("CONSUMER.DELETE.EVENTS.custody")
    write(site.config, numbered(20, 100), start=3)
    drain(site)
    assert set(exported_lines(site)) <= set(receiver.lines())


def test_a_changed_line_is_never_delivered(site, receiver, impatient):
    write(site.config, numbered(60), batch=3)
    site.edit(5, b'"n":4', b'"n":9')
    assert "damaged" in drain(site, code=1)
    assert receiver.sequences() == [1, 2, 3]


def test_damage_in_a_closed_log_is_listed_and_passed(site, receiver):
    write(site.config, numbered(9), batch=3)
    site.edit(8, b'"n":7', b'"n":9')
    run(site, "recover", "--accept")
    drain(site)
    assert receiver.sequences() == [1, 2, 3, 4, 5, 6]
    assert ["damaged" in each["why"] for each in ask(site, "followers")["refusals"]] == [True] * 3


def test_a_daemon_passes_records_on_at_once_and_outlasts_a_far_side_that_hangs(site, receiver):
    with reserved_port() as address:
        site.configure(metrics={"listen": address})
        daemon = site.start()
        delays = []
        for count in range(1, 8):
            site.publish(numbered(1))
            wait_for(lambda count=count: len(receiver.lines()) == count)
            now = time.time_ns() - (time.monotonic() - receiver.requests[-1].at) * 1e9
            delays.append((now - json.loads(receiver.lines()[-1])["stored_at_ns"]) / 1e9)
        assert sorted(delays)[3] < 0.5, delays  # Without being woken it would take a second.
        asked, released = threading.Event(), threading.Event()
        receiver.answer = lambda body: (asked.set(), released.wait(60), (None, {}))[-1]
        site.publish(numbered(1))
        assert asked.wait(30)
        site.publish(numbered(4))
        site.wait_until_acked()
        wait_for(lambda: scrape(address).get("follower_lag_entries:siem", 0) >= 5)
        daemon.kill()
        daemon.wait()
    receiver.answer = lambda body: (204, {})
    released.set()
    wait_for(lambda: len(receiver.requests) == 8)
    site.configure(metrics=None)
    drain(site)
    assert receiver.requests[7].body == receiver.requests[8].body
    assert receiver.sequences() == list(range(1, 13))


def test_a_far_side_that_refuses_everything_is_at_fault_itself(site, receiver, impatient):
    receiver.answer = lambda body: (400, {})
    assert "has taken no later one" in drain(site, [message(b'"poison"'), *numbered(4)], code=1)
    assert lag_of(site, "siem")["refused"] == 0
    receiver.answer = lambda body: (400 if b"poison" in body else 204, {})
    drain(site, [message(b'"poison"')])
    assert (receiver.sequences(), lag_of(site, "siem")["refused"]) == ([2, 3, 4, 5], 2)

    receiver.answer = lambda body: (400, {})
    drain(site, numbered(2))
    drain(site, numbered(2), code=1)
    assert lag_of(site, "siem")["refused"] == 4
    receiver.answer = lambda body: (204, {})
    drain(site)
    assert receiver.sequences() == [2, 3, 4, 5, 9, 10]


def test_a_long_run_of_refused_records_is_passed_once_a_later_one_is_taken(site, receiver, monkeypatch):
    monkeypatch.setattr(chunks, "_TRIED_AHEAD", 3)
    receiver.answer = lambda body: (422 if b"poison" in body else 204, {})
    drain(site, [*[message(b'"poison"')] * 9, *numbered(2)])
    assert (receiver.sequences(), lag_of(site, "siem")["refused"]) == ([10, 11], 9)

"""Old damage that no backup can mend must not hold erasure for ever, nor be hidden."""

from tests.audit.offline import tracked
from tests.evidence.helpers import WITHOUT_ORACLE, ask, run, write
from tests.retention.helpers import all_bytes, apply, doomed, expire
from tests.support.site import numbered


def damage_an_old_record(site):
    expire(site)
    write(site.config, doomed(2))
    write(site.config, tracked(2), 3, batch=1)
    site.edit(1, b"doomed-0", b"rotted-0")


@WITHOUT_ORACLE
def test_a_damaged_log_can_be_closed_so_that_later_records_are_erased(any_site):
    site = any_site
    damage_an_old_record(site)
    assert "recover --help" in run(site, "retention apply", "--yes", code=1).stderr
    assert "Closed log" in run(site, "recover", "--accept-damage").stdout
    assert "No open log" in run(site, "recover", "--accept-damage").stdout
    write(site.config, doomed(1, 2), 5)
    run(site, "hold review", "--authority", "Court", "--reason", "The list is whole")
    assert apply(site, "--accept-damage", code=1)["erased"] == 1
    assert b"doomed-2" not in all_bytes(site)
    result = ask(site, "verify", code=1)
    assert ([fault["what"] for fault in result["faults"]], len(result["discontinuities"])) == (["edited"], 1)


def test_a_sound_log_stays_open_and_a_rollback_is_not_accepted_with_damage(site):
    write(site.config, tracked(6), batch=1)
    assert "No open log" in run(site, "recover", "--accept-damage").stdout
    assert ask(site, "verify")["discontinuities"] == []
    site.edit(1, b'"stream_sequence":1', b'"stream_sequence":9')
    site.truncate(5)
    assert "recover CONFIG --accept`" in run(site, "recover", "--accept-damage", code=1).stderr


def test_a_log_that_a_database_worker_holds_is_not_closed(postgres_site):
    damage_an_old_record(postgres_site)
    daemon = postgres_site.start()
    assert "still writes" in run(postgres_site, "recover", "--accept-damage", code=1).stderr
    daemon.stop()
    assert ask(postgres_site, "verify", code=1)["discontinuities"] == []


def test_a_running_daemon_goes_on_in_the_new_log_of_a_file_store(site):
    site.drain(numbered(2))
    site.drain(numbered(2, 2))
    site.edit(1, b'{"n":0}', b'{"n":9}')
    (closed,) = site.segments()
    daemon = site.start()
    run(site, "recover", "--accept-damage")
    before = closed.read_bytes()
    site.publish(numbered(3, 4))
    site.wait_until_acked()
    daemon.stop()
    assert closed.read_bytes() == before
    assert b'{"n":6}' in site.segments()[-1].read_bytes()
    assert [fault["what"] for fault in ask(site, "verify", code=1)["faults"]] == ["edited"]

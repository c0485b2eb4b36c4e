"""Every store survives a crash, and none goes on quietly after a rollback."""

from tests.support.site import numbered, wait_for


def test_kill_9_under_load_leaves_each_message_once(any_site):
    any_site.configure(delivery={"batch_size": 5}, consumer_management={"ack_wait_seconds": 1})
    messages = []
    for _ in range(3):
        daemon = any_site.start()
        before = any_site.consumer()["num_pending"]
        messages += (more := numbered(200, len(messages)))
        any_site.publish(more)
        wait_for(lambda before=before: any_site.consumer()["num_pending"] < before + 180)
        daemon.kill()
        daemon.wait()
    any_site.drain()
    any_site.assert_holds(messages)


def test_a_restored_store_stops_the_daemon_until_that_is_accepted(any_site):
    any_site.drain(numbered(5))
    any_site.drain(numbered(5, 5))
    any_site.truncate(6)
    assert "recover CONFIG --accept" in any_site.drain(code=1).stderr
    assert "Closed log" in any_site.cli("recover", "--accept").stdout
    any_site.api("CONSUMER.DELETE.EVENTS.custody")
    assert "5 stored, 0 quarantined, 5 redelivered" in any_site.drain().stderr
    assert any_site.wire() == numbered(10)
    assert len(any_site.json("verify")["discontinuities"]) == 1


def test_the_daemon_does_not_sign_over_an_edited_last_batch(any_site):
    any_site.drain(numbered(3))
    any_site.edit(3, b'{"n":2}', b'{"n":7}')
    assert "does not match its checkpoint" in any_site.drain(numbered(1, 3), code=1).stderr
    assert any_site.consumer()["ack_floor"]["stream_seq"] == 3

"""An accepted loss stays listed, and only a new one fails the checks."""

import json

from tests.accounting.helpers import WHO, accept, check, in_gaps, lose, spans
from tests.consumer.helpers import recreate_stream
from tests.operations.helpers import get, scrape
from tests.report.pages import report
from tests.support.postgres_server import free_port
from tests.support.site import numbered, wait_for


def test_the_next_loss_fails_the_check_again(any_site):
    site = any_site
    site.drain(numbered(2))
    lose(site, 3)
    assert spans(accept(site, "--dry-run")) == [([[3, 5]], True)]
    check(site, code=1, stored=2, missing=3)
    assert spans(accept(site)) == [([[3, 5]], True)]
    (loss,) = check(site, stored=2, missing=3, accepted=3)["losses"]
    assert (loss["accepted"]["authority"], loss["accepted"]["reason"]) == WHO[1::2]
    lose(site, 4)
    check(site, code=1, stored=2, missing=7, accepted=3)
    site.drain()
    check(site, code=1, stored=2, missing=7, accepted=3)
    assert spans(accept(site)) == [([[6, 9]], True)]
    check(site, stored=2, missing=7, accepted=7)
    assert sorted(in_gaps(site)) == list(range(3, 10))
    site.cli("verify")


def test_accepting_again_enters_nothing(site):
    site.drain(numbered(1))
    assert "no loss to accept" in site.cli("accept-loss", *WHO).stdout
    lose(site, 1)
    assert "Accepted 1 loss." in site.cli("accept-loss", *WHO).stdout
    assert accept(site) == []
    assert len(site.notices("loss_accepted")) == 1
    said = site.cli("coverage").stdout
    assert "by Duty officer: The limit was too low" in said and "OK" not in said


def test_without_the_server_only_recorded_losses_are_accepted_and_only_when_asked(site):
    site.drain(numbered(1))
    lose(site, 2)
    site.drain()
    lose(site, 4)
    # Not a restart, in which the server can forget the consumer's state. That would look like a restore.
    url = site.settings["nats"]["url"]
    site.configure(nats={"url": f"nats://127.0.0.1:{free_port()}"})
    said = site.cli("accept-loss", *WHO, code=1).stderr
    assert "Nothing was accepted" in said and "--offline" in said
    assert site.notices("loss_accepted") == []
    assert spans(accept(site, "--offline")) == [([[2, 3]], True)]
    check(site, "--offline", stored=1, missing=2, accepted=2)
    site.configure(nats={"url": url})
    check(site, code=1, stored=1, missing=6, accepted=2)


def test_a_running_daemon_shows_a_loss_until_it_is_accepted(site, address):
    def shown():
        status, text = get(address, "/readyz")
        assert status == 200
        return scrape(address)["unaccepted_loss_messages"], json.loads(text)["unaccepted_losses"]

    site.drain(numbered(1))
    lose(site, 3)
    daemon = site.start()
    wait_for(lambda: shown() == (3, 3))
    accept(site)
    wait_for(lambda: shown() == (0, 0))
    site.publish(numbered(2))
    site.wait_until_acked()
    daemon.stop()
    check(site, stored=3, missing=3, accepted=3)
    site.cli("verify")


def test_each_recreation_of_the_stream_is_a_loss_of_its_own(site):
    site.drain(numbered(5))
    for stored in 7, 9:
        recreate_stream(site)
        site.drain(numbered(2))
        assert "recreated or restored" in site.cli("coverage", code=1).stdout
        (loss,) = accept(site)
        assert (loss["count"], loss["beyond"], loss["exact"]) == (None, 5 if stored == 7 else 2, False)
        check(site, stored=stored)


def test_a_recreation_is_accepted_only_once_the_daemon_has_entered_it(site):
    site.drain(numbered(5))
    recreate_stream(site)
    lose(site, 2)
    assert len(accept(site, "--dry-run")) == 2
    assert "Run the daemon" in site.cli("accept-loss", *WHO, code=1).stderr
    site.drain()
    assert len(accept(site)) == 2
    site.cli("coverage")
    recreate_stream(site)
    lose(site, 1)
    site.cli("coverage", code=1)
    site.drain()
    site.cli("coverage", code=1)


def test_status_fails_until_the_loss_is_accepted(site):
    site.drain(numbered(2))
    assert "Losses      none\n" in site.cli("status").stdout
    lose(site, 3)
    assert "Losses      3 missing\n" in site.cli("status", code=1).stdout
    accept(site)
    counts = site.json("status")["losses"]
    assert {name: count for name, count in counts.items() if count} == {"accepted": 3}


def test_the_report_lists_losses_and_draws_them(site):
    site.drain(numbered(2))
    lose(site, 3)
    site.cli("accept-loss", "--authority", "<b>Officer</b>", "--reason", "Known")
    page = report(site)
    assert "1 loss was accepted" in page["body"] and "b" not in page.tags
    site.drain(numbered(1))
    lose(site, 4)
    page = report(site, code=1)
    assert "4 messages are missing" in page["body"]
    for row in "EVENTS 3-5 3 ", "<b>Officer</b>: Known", "EVENTS 7-10 4 ":
        assert row in page["table"]
    assert page.html.count('class="band accepted"') == page.html.count('class="band missing"') == 1

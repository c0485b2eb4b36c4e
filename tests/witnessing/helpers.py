from tests.evidence.helpers import ask, run
from tests.followers.helpers import drain


def enrolled(site, *witnesses, authority=None, messages=()):
    """Go through the first start as an operator does: no witness knows a log before it exists."""
    site.configure(
        ledger={"witnesses": [each.setting for each in witnesses], "timestamp_url": authority and authority.url}
    )
    assert "nats-sink witnesses CONFIG" in drain(site, messages, code=1)
    for witness in witnesses:
        witness.enrol(run(site, "witnesses").stdout)
    drain(site)


def waiting(site, *arguments, code=0):
    return [each["waiting_entries"] for each in ask(site, "status", *arguments, code=code)["witnesses"]]


def sizes(site):
    return [each["size"] for each in ask(site, "checkpoint")["checkpoints"]]

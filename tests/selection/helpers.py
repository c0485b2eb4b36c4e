import json

from nats_sinks.admission.admit import Admission
from nats_sinks.daemon.recovery import prepare
from nats_sinks.records.envelope import Delivery
from nats_sinks.store.digest_key import digest_key_for_writing
from nats_sinks.store.plugins import open_store
from tests.audit.offline import EPOCH_NS
from tests.evidence.helpers import ask, run

WHY = "--authority", "Court", "--reason", "Inquiry"


def store(site, messages, start=1, epoch_ns=EPOCH_NS):
    """Store one batch as a daemon does, under the store's digest key. Message n reaches JetStream n seconds in."""
    config = site.config
    digest_key = digest_key_for_writing(config)
    admit = Admission(config, digest_key).admit
    times = {n: epoch_ns + n * 10**9 for n in range(start, start + len(messages))}
    records = [
        admit(Delivery(*each, "EVENTS", n, times[n], "custody", n, times[n])) for n, each in enumerate(messages, start)
    ]
    with open_store(config) as opened:
        opened.start()
        prepare(opened, digest_key)
        opened.write_batch(records)


def sequences(records):
    return [each["stream_sequence"] for each in records]


def found(site, *flags, code=0):
    """The stream sequences that a query gives, with the index and without."""
    answer = sequences(ask(site, "query-lineage", *flags, code=code)["records"])
    assert sequences(ask(site, "query-lineage", *flags, "--scan", code=code)["records"]) == answer
    return answer


def exported(site, *flags):
    return sequences(map(json.loads, run(site, "export", *flags).stdout.splitlines()))


def erase(site, *flags, code=0):
    return ask(site, "erase", *flags, *WHY, "--yes", code=code)


def erasing(site, command, *flags):
    """Run a command that erases, which must leave nothing behind."""
    result = ask(site, command, *flags, "--yes")
    assert (result["ok"], result["faults"], result["expired_left"], result["traces"]) == (True, [], 0, [])
    return result

"""Compares the stores, the DLQ and the followers with what was published, and with the routes."""

import json
from base64 import b64decode
from collections.abc import Iterator
from typing import NamedTuple

from campaign.checker import Evidence, Findings, check
from campaign.messages import MARK
from campaign.routes.marked import ROUTE_SETS, MarkedMessages
from campaign.routes.site import DEAD_LETTERS, STREAMS, Site
from campaign.stored import decode_record


class _OfStream(NamedTuple):
    site: Site
    stream: str

    def lines(self) -> Iterator[bytes]:
        key = b'"stream":"%b"' % self.stream.encode()
        return (line for store in self.site.stores.values() for line in store.lines() if key in line)


def examine(site: Site) -> Findings:
    findings = Findings()
    for stream, publisher in site.publishers.items():
        # One server that was only ever stopped in good order loses nothing, so every loss is the daemon's.
        delivered = bytearray([1]) * len(publisher.sequences)
        evidence = Evidence(site.seed, stream, publisher.sequences, delivered, bytearray(), True, MarkedMessages)
        found = check(evidence, _OfStream(site, stream))
        findings.counts.update(found.counts)
        findings.examples += found.examples
    _check_places(site, findings)
    _check_followers(site, findings)
    return findings


def _check_places(site: Site, findings: Findings) -> None:
    messages = {stream: MarkedMessages(site.seed, stream) for stream in STREAMS}

    def check_place(store: str, what: str, stream: str, content: bytes) -> None:
        for number in map(int, MARK.findall(content)):
            markings = messages[stream].markings(number)
            if store not in {markings.store_under(ROUTE_SETS[each]) for each in site.route_sets_used}:
                findings.add("misplaced", f"{what} has message {number} of {stream}, with {markings}")
            findings.counts["rerouted"] += store != markings.store_under(ROUTE_SETS[0])

    for name, store in site.stores.items():
        for record in map(decode_record, store.lines()):
            findings.counts[f"in {name}"] += 1
            check_place(name, f"the store {name}", record.stream, bytes(record.payload))
    for sequence in range(1, site.api(f"STREAM.INFO.{DEAD_LETTERS}")["state"]["last_seq"] + 1):
        letter = b64decode(site.api(f"STREAM.MSG.GET.{DEAD_LETTERS}", {"seq": sequence})["message"]["data"])
        letter_body = json.loads(letter)
        findings.counts["letters"] += 1
        check_place("default", "the DLQ", letter_body["stream"], b64decode(letter_body["payload_base64"]))
    if MARK.search(site.log.read_bytes()):
        findings.add("misplaced", "the daemon's log has a body")


def _check_followers(site: Site, findings: Findings) -> None:
    for name, replica in site.replicas.items():
        if sorted(map(bytes.rstrip, replica.lines())) != sorted(map(bytes.rstrip, site.stores[name].lines())):
            findings.add("not_followed", f"the replica of {name} has other records")
    followed = {(each.stream, each.stream_sequence) for each in map(decode_record, site.stores["tenant"].lines())}
    for stream, sequence in followed ^ site.receiver.received:
        findings.add("not_followed", f"the http follower and its store differ in #{sequence} of {stream}")

import json
from base64 import b64decode
from contextlib import suppress
from hashlib import sha256

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nats_sinks.audit.bundle import parse_bundle
from nats_sinks.audit.subtrees import SubtreeRoots
from nats_sinks.ledger.proofs import Proof, consistency_spans, inclusion_spans, verify_consistency, verify_inclusion
from tests.audit.offline import OfflineSite
from tests.support.site import shared_data

LEAVES = [sha256(b"\0%d" % n).digest() for n in range(140)]
PLACES = st.integers(1, len(LEAVES)).flatmap(lambda size: st.tuples(st.integers(0, size - 1), st.just(size)))
HASHES = st.lists(st.binary(min_size=32, max_size=32), max_size=8)


def split(leaves):
    return max(2**n for n in range(10) if 2**n < len(leaves))


def root(leaves):
    if len(leaves) == 1:
        return leaves[0]
    return sha256(b"\1" + root(leaves[: split(leaves)]) + root(leaves[split(leaves) :])).digest()


def rfc_path(index, leaves):
    if len(leaves) == 1:
        return []
    if index < (k := split(leaves)):
        return [*rfc_path(index, leaves[:k]), root(leaves[k:])]
    return [*rfc_path(index - k, leaves[k:]), root(leaves[:k])]


def rfc_subproof(old, leaves, whole=True):
    if old == len(leaves):
        return [] if whole else [root(leaves)]
    if old <= (k := split(leaves)):
        return [*rfc_subproof(old, leaves[:k], whole), root(leaves[k:])]
    return [*rfc_subproof(old - k, leaves[k:], False), root(leaves[:k])]


def passes(check, *arguments):
    try:
        check(*arguments)
    except ValueError:
        return False
    return True


def spoiled(hashes):
    yield [*hashes, LEAVES[0]]
    for at in range(len(hashes)):
        yield hashes[:at] + hashes[at + 1 :]
        yield [*hashes[:at], bytes(32), *hashes[at + 1 :]]


@pytest.mark.parametrize(
    ("name", "check", "fields"),
    [
        ("inclusion", verify_inclusion, ["leafHash", "leafIdx", "treeSize", "proof", "root"]),
        ("consistency", verify_consistency, ["size1", "size2", "proof", "root1", "root2"]),
    ],
)
def test_the_outside_vectors_pass(name, check, fields):
    def argument(case, field):
        if field == "proof":
            return [b64decode(each or "") for each in case[field] or []]
        return case[field] if isinstance(case[field], int) else b64decode(case[field] or "")

    cases = list(map(json.loads, shared_data(f"merkle/{name}.jsonl").read_text().splitlines()))
    wrong = [each["file"] for each in cases if passes(check, *(argument(each, f) for f in fields)) == each["wantErr"]]
    assert (len(cases), wrong) == (98, [])


@given(PLACES)
def test_an_inclusion_proof_is_the_rfcs_and_no_other_passes(place):
    index, size = place
    hashes, top = [root(LEAVES[start:end]) for start, end in inclusion_spans(index, size)], root(LEAVES[:size])
    assert hashes == rfc_path(index, LEAVES[:size])
    verify_inclusion(LEAVES[index], index, size, hashes, top)
    assert not any(passes(verify_inclusion, LEAVES[index], index, size, each, top) for each in spoiled(hashes))
    assert not any(passes(verify_inclusion, LEAVES[index], index + step, size, hashes, top) for step in (-1, 1))


@given(PLACES)
def test_a_consistency_proof_is_the_rfcs_and_no_other_passes(place):
    old, size = place[0] + 1, place[1]
    hashes = [root(LEAVES[start:end]) for start, end in consistency_spans(old, size)]
    roots = root(LEAVES[:old]), root(LEAVES[:size])
    assert hashes == rfc_subproof(old, LEAVES[:size])
    verify_consistency(old, size, hashes, *roots)
    assert not any(passes(verify_consistency, old, size, each, *roots) for each in spoiled(hashes))
    assert not passes(verify_consistency, old, size, hashes, bytes(32), roots[1])


def test_a_store_gives_the_rfcs_proofs_wherever_its_batches_end(tmp_path):
    site = OfflineSite(tmp_path)
    site.fill(1, 2, 5, 8, 1, 3, 13, 2)
    with site.open() as store:
        [log] = store.storage.logs()
        roots = SubtreeRoots(store.storage, log)
        leaves = [sha256(b"\0" + line).digest() for batch in store.storage.batches(log) for line in batch.lines]
        assert len(leaves) == 37
        for n in range(37):
            assert roots.of(inclusion_spans(n, 37)) == rfc_path(n, leaves)
            assert roots.of(consistency_spans(n + 1, 37)) == rfc_subproof(n + 1, leaves)


@given(st.integers(0, 2**63 - 1), HASHES, st.text(min_size=1))
def test_a_proof_survives_its_text_form(index, hashes, checkpoint):
    assert Proof.parse(Proof(index, hashes, checkpoint).text()) == (index, hashes, checkpoint)


@given(HASHES, st.integers(0, 300), st.integers(0, 2), st.text(max_size=2))
def test_a_proof_has_one_spelling(hashes, at, cut, added):
    text = Proof(5, hashes, "note\n").text()
    text = text[:at] + added + text[at + cut :]
    with suppress(ValueError):
        assert Proof.parse(text).text() == text


@given(st.text() | st.sampled_from(["[" * 100_000, '{"schema":"nats_sinks.proof.v1","entries":[],"growth":[]}']))
def test_other_text_is_no_bundle(text):
    with pytest.raises(ValueError, match=r"not a proof bundle|proves nothing"):
        parse_bundle(text)

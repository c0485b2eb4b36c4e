from hashlib import sha256

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nats_sinks.common.strictjson import encode
from nats_sinks.ledger.commit import Commit, decode_commit
from nats_sinks.ledger.note import Checkpoint, Signer, UnknownKey, Verifier, verify_note
from nats_sinks.ledger.tree import Tree, leaf_hashes
from tests.support.site import shared_data

SIGNER = Signer("test", bytes(range(32)))
LINES = st.lists(st.binary(max_size=8), max_size=70)


def rfc6962_root(lines):
    if len(lines) < 2:
        return sha256(b"\0" + lines[0] if lines else b"").digest()
    split = 1 << (len(lines) - 1).bit_length() - 1
    return sha256(b"\1" + rfc6962_root(lines[:split]) + rfc6962_root(lines[split:])).digest()


@given(st.lists(LINES, max_size=5))
def test_a_tree_grown_in_batches_has_the_root_of_the_rfc(batches):
    tree = Tree()
    for lines in batches:
        tree = tree.extended(leaf_hashes(lines))
    assert tree.root() == rfc6962_root([line for lines in batches for line in lines])


def test_a_checkpoint_from_another_implementation_verifies():
    note = (shared_data("merkle") / "checkpoint-3.txt").read_text()
    key = Verifier.parse("example.com/log/testdata+33d7b496+AeHTu4Q3hEIMHNqc6fASMsq3rKNx280NI+oO5xCFkkSx")
    assert verify_note(note, [SIGNER.verifier, key]) is key
    assert Checkpoint.parse(note).root == Tree().extended(leaf_hashes([b"one", b"two", b"three"])).root()


@given(st.binary(min_size=32, max_size=32))
def test_keys_survive_their_text_form(seed):
    signer = Signer("some.name/x", seed)
    again = Signer.parse(signer.secret_text() + "\r\n")
    assert verify_note(again.sign("text\n"), [Verifier.parse(str(signer.verifier))])


def test_unknown_signatures_are_ignored_but_one_must_be_known():
    other = Signer.generate("other")
    both = SIGNER.sign("text\n") + other.sign("text\n").split("\n\n")[1]
    assert verify_note(both, [other.verifier]) is other.verifier
    with pytest.raises(UnknownKey):
        verify_note(SIGNER.sign("text\n"), [other.verifier])


@given(st.data())
def test_no_changed_character_of_a_note_verifies(data):
    note = SIGNER.sign(Checkpoint("origin", 12, bytes(32)).text())
    at = data.draw(st.integers(0, len(note) - 1))
    other = data.draw(st.sampled_from("AB0=+/ \n\u2014").filter(lambda character: character != note[at]))
    with pytest.raises(ValueError):
        verify_note(note[:at] + other + note[at + 1 :], [SIGNER.verifier])


@given(LINES.filter(bool))
def test_a_commit_line_round_trips_and_is_bound_to_its_log(lines):
    leaves = leaf_hashes(lines)
    commit = Commit.sign("log", Tree().extended(leaves), leaves, SIGNER)
    assert decode_commit(encode(commit)) == commit
    assert decode_commit(encode(commit) + b" ") is None
    assert (commit.first, commit.verify("log", [SIGNER.verifier])) == (0, SIGNER.verifier)
    with pytest.raises(ValueError, match="another log"):
        commit.verify("other", [SIGNER.verifier])

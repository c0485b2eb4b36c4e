"""What a publisher wrote cannot steer a terminal, and JSON keeps its meaning."""

import json
import os
import pty
import subprocess
import sys
import tty
from contextlib import suppress
from typing import NamedTuple

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nats_sinks.cli.output import print_json
from nats_sinks.common.strictjson import encode
from nats_sinks.common.text import escape_unprintable
from nats_sinks.jetstream.messages import make_message
from tests.admission.helpers import add_profile
from tests.support.site import COMMAND, cli, message

UNPRINTABLE = "a\x9b2J\u202e\x7f\u2028\U000e0041é"


def on_terminal(*command):
    ours, theirs = pty.openpty()
    tty.setraw(theirs)
    shown = b""
    with subprocess.Popen(list(map(str, command)), stdout=theirs) as process:
        os.close(theirs)
        with suppress(OSError):  # The end of a terminal's output is an error.
            while data := os.read(ours, 2**16):
                shown += data
    os.close(ours)
    assert process.returncode == 0
    return shown.decode()


def is_harmless(text):
    return text.replace("\n", "").isprintable()


@given(st.text())
def test_escaped_json_means_the_same(text):
    escaped = escape_unprintable(encode({text: [text]}).decode())
    assert escaped.isprintable() and json.loads(escaped) == {text: [text]}


def test_a_stored_value_is_escaped_in_json_output(site):
    site.drain([message(id=UNPRINTABLE, metadata={"track_id": "T"})])
    query = ["query-lineage", site.path, "--field", "track_id", "--value", "T", "--format", "json"]
    shown = on_terminal(*COMMAND, *query)
    assert is_harmless(shown) and "é" in shown
    assert json.loads(shown)["records"][0]["message_id"] == UNPRINTABLE


def test_synthetic_events_are_escaped_on_a_terminal(site):
    add_profile(site, "odd", example={"metadata": {}, "body": {"text": UNPRINTABLE}})
    shown = on_terminal(*COMMAND, "synth", site.path, "--profile", "odd", "--count", "1", "--print")
    assert is_harmless(shown)
    assert json.loads(json.loads(shown)["body"]) == {"text": UNPRINTABLE}


def test_bytes_are_escaped_on_a_terminal_and_exact_in_a_pipe():
    writes = [b"\x1b[2J\r\xff \xe2\x80", b"\xae\xc3\xa9\r\n\xc2"]
    program = "from nats_sinks.cli.output import binary_stdout\n"
    program += f"with binary_stdout() as stdout: stdout.writelines({writes!r})"
    assert on_terminal(sys.executable, "-c", program) == "\\u001b[2J\\u000d\\xff \\u202eé\r\n\\xc2"
    assert subprocess.check_output([sys.executable, "-c", program]) == b"".join(writes)


class Pair(NamedTuple):
    first: int
    second: bytes


class Holder(msgspec.Struct, omit_defaults=True, rename="camel"):
    held_value: object
    absent: int = 0


@pytest.mark.parametrize(
    "value",
    [b"\xff", Pair(1, b"x"), {1: {2}}, [], {}, 2**64, -(2**70), msgspec.Raw(b'{"n":\r1.10,"big":1e999}'), float("inf")],
    ids=range(9),
)
def test_json_output_takes_whatever_a_record_can_hold(capsysbinary, value):
    for each in value, [Holder(value)]:
        print_json(each)
        assert capsysbinary.readouterr().out == msgspec.json.format(encode(each), indent=2) + b"\n"


def test_a_message_carries_values_that_orjson_would_change():
    assert b'{"n":1180591620717411303424}' in make_message("a", metadata={"n": 2**70}).headers
    assert b'{"n":NaN,"1":null}' in make_message("a", metadata={"n": float("nan"), 1: None}).headers


def test_init_refuses_a_directory_that_a_config_cannot_name(tmp_path):
    assert "not UTF-8" in cli("init", tmp_path / "a.toml", "--directory", os.fsdecode(b"\xff"), code=2).stderr
    assert not (tmp_path / "a.toml").exists()

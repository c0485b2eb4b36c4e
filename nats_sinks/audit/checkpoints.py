"""Reads back the checkpoints that someone kept."""

import re
from contextlib import suppress
from pathlib import Path

import msgspec

from nats_sinks.common.strictjson import NOT_JSON
from nats_sinks.config.base import read_text
from nats_sinks.errors import ConfigError
from nats_sinks.ledger.note import Checkpoint

MAX_CHECKPOINT_FILE_BYTES = 16 * 2**20

_NOTE = re.compile("^[^\n]+\n[0-9]+\n[^\n]+\n\n(?:\u2014 [^\n]+\n)+", re.MULTILINE)


class _Head(msgspec.Struct):
    note: str


class _AsJson(msgspec.Struct):
    """What `checkpoint --format json` prints. Only the notes are signed, so only they count."""

    checkpoints: list[_Head]


def read_checkpoints(path: Path) -> list[str]:
    """Every checkpoint in the file. One that cannot be read must not be passed over, as it would check nothing."""
    text = read_text(path, "the checkpoint file", MAX_CHECKPOINT_FILE_BYTES)
    with suppress(*NOT_JSON):
        text = "\n".join(each.note for each in msgspec.json.decode(text, type=_AsJson).checkpoints)
    text = "\n".join(map(str.strip, text.split("\n"))) + "\n"
    notes = _NOTE.findall(text)
    try:
        if not notes or _NOTE.sub("", text).strip():
            raise ValueError("it has text that is no signed note")
        for note in notes:
            Checkpoint.parse(note)
    except ValueError as error:
        raise ConfigError(
            f"{path} is no checkpoint file: {error}. Save the output of `nats-sink checkpoint`."
        ) from None
    return notes

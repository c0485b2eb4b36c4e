"""Reads back the checkpoints that someone kept."""

import re
from pathlib import Path

from nats_sinks.config.base import read_text
from nats_sinks.errors import ConfigError
from nats_sinks.ledger.note import Checkpoint

MAX_CHECKPOINT_FILE_BYTES = 16 * 2**20

_NOTE = re.compile("^[^\n]+\n[0-9]+\n[^\n]+\n\n(?:\u2014 [^\n]+\n)+", re.MULTILINE)


def read_checkpoints(path: Path) -> list[str]:
    """Every checkpoint in the file. One that cannot be read must not be passed over, as it would check nothing."""
    lines = read_text(path, "the checkpoint file", MAX_CHECKPOINT_FILE_BYTES).split("\n")
    text = "\n".join(map(str.strip, lines)) + "\n"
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

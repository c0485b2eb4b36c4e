"""Applies a changed config, by starting the program anew in the same process.

Helper processes can be forked safely only from a fresh interpreter, and that also reads every profile and key again.
"""

import asyncio
import logging
import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

from nats_sinks.common.strictjson import NOT_JSON, decode
from nats_sinks.common.text import printable

RELOADING = "NATS_SINKS_RELOADING"
"""Set for the check of a new config, to the address of the running daemon's metrics."""

_CHECK_SECONDS = 120

logger = logging.getLogger(__name__)


async def is_usable(config_file: Path, listening_on: str) -> bool:
    """Check the config as `test-sink` does, in another process, and log why it is refused if it is."""
    command = sys.executable, "-m", "nats_sinks", "test-sink", str(config_file), "--format", "json"
    environment, pipe = os.environ | {RELOADING: listening_on}, asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(*command, stdout=pipe, stderr=pipe, env=environment)
    try:
        async with asyncio.timeout(_CHECK_SECONDS):
            output, errors = await process.communicate()
        faults = _faults(output, errors)
    except TimeoutError:
        faults = [f"Its check took over {_CHECK_SECONDS} s."]
    finally:
        if process.returncode is None:
            process.kill()
    for fault in faults:
        logger.error("Refused the new config, and the old one goes on. %s", printable(fault))
    return not faults


def _faults(output: bytes, errors: bytes) -> list[str]:
    try:
        checks = decode(output)["checks"]
    except NOT_JSON:
        return [line.removeprefix("Error: ") for line in errors.decode(errors="replace").splitlines()] or ["It failed."]
    # A follower may be out of reach for days, and catches up by itself.
    essential = (check for check in checks if not check["name"].startswith(("follower", "witness")))
    return [check["detail"] for check in essential if not check["ok"]]


def start_anew() -> NoReturn:
    """Call it with the signals blocked, so that one which comes meanwhile waits for the new program's handler."""
    assert signal.SIGHUP in signal.pthread_sigmask(signal.SIG_BLOCK, [])
    logging.shutdown()
    os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])

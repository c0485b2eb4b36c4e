"""Enters in the log who packaged, republished or erased what, and when."""

import os
import pwd
import socket
from typing import Any

from nats_sinks.audit.selection import Selection
from nats_sinks.errors import CustodyError
from nats_sinks.records.record import Notice, Ref
from nats_sinks.store.store import Store

KIND = "action"


def who() -> str:
    """Name the account that runs this process, and its host."""
    try:
        user = pwd.getpwuid(os.getuid()).pw_name
    except KeyError:  # As in a container.
        user = f"uid {os.getuid()}"
    through = f" (sudo by {caller})" if (caller := os.environ.get("SUDO_USER")) else ""
    return f"{user}@{socket.gethostname()}{through}".encode(errors="replace").decode()


def action(command: str, selection: Selection, authority: str | None, reason: str | None, **facts: Any) -> Notice:
    """Describe what a command did. The log is kept for ever, so it gets no value of the selection."""
    return Notice.of(
        KIND,
        command=command,
        by=who(),
        authority=authority and selection.redact(authority),
        reason=reason and selection.redact(reason),
        paths=selection.paths(),
        since_ns=selection.since_ns,
        until_ns=selection.until_ns,
        clock=selection.clock,
        **facts,
    )


def enter(store: Store, notice: Notice) -> Ref:
    """Commit a notice. Raises CustodyError or OSError, having changed nothing, where this login may not write."""
    if store.is_copy:
        raise CustodyError("A copy is never written.")
    if store.config.is_made_up:
        raise CustodyError("A store that is named by its directory is only read.")
    if store.state.signer() is None:
        raise CustodyError(f"There is no signing key at {store.state.key_file}.")
    store.log.probe()
    with store.log.maintenance():
        return store.log.add_notices([notice])[0]

"""Errors, sorted by whose fault they are, since that decides what happens next.

No message here may hold a body, a metadata value or a secret.
"""


class CustodyError(Exception):
    """A failure with a message fit for an operator: the cause, then the next step."""

    exit_code = 1


class ConfigError(CustodyError):
    """The config or the command line is wrong."""

    exit_code = 2


class NothingToArchive(ConfigError):
    """The store is not of a kind that is archived, or is not set up for it."""


def missing_extra(extra: str, package: str, what: str | None = None) -> ConfigError:
    """The project is not on PyPI, so the hint must not name it to pip."""
    cause = what or f"sink.type: `{extra}` needs a driver"
    return ConfigError(f"{cause}. Run `pip install '{package}'`, or `pip install '.[{extra}]'` in a clone.")


class StoreUnavailable(CustodyError):
    """The store cannot be used now. The daemon holds its batch, retries, and quarantines nothing."""


class StoreInUse(CustodyError):
    """Another daemon owns the store."""


class NatsUnavailable(CustodyError):
    """The server did not answer. It may later."""


class Denied(NatsUnavailable):
    """The server's permissions do not allow a request. Someone may grant it later."""


class LeftBehind(CustodyError):
    """A drain has stored its messages, and a follower or a bucket lacks some."""


class IntegrityError(CustodyError):
    """The store contradicts its evidence. The daemon stops rather than sign over it."""


class Rejection(Exception):
    """A message's own fault. That message alone is quarantined."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(f"{reason}: {detail}")
        self.reason = reason
        self.detail = detail

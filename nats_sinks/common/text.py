"""Keeps other people's text harmless in a log line or on a terminal."""

import re

# All but printable ASCII and the white space that lays text out. A lone carriage return could overwrite a line.
_MAY_BE_UNPRINTABLE = re.compile(r"[^ -~\t\n\r]+|\r(?!\n)")


def printable(text: str, limit: int = 10_000) -> str:
    """Escape control and direction-changing characters, and cut what is longer than `limit`."""
    shown = text if len(text) <= limit else text[: limit - 3] + "..."
    if shown.isprintable():
        return shown
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in shown)


def escape_unprintable(text: str) -> str:
    """Write unprintable characters as JSON's \\u escapes, so that JSON keeps its meaning. Lines and tabs stay."""
    return _MAY_BE_UNPRINTABLE.sub(_escape_run, text)


def _escape_run(run: re.Match[str]) -> str:
    if run[0].isprintable():
        return run[0]
    return "".join(c if c.isprintable() else _json_escape(c) for c in run[0])


def _json_escape(character: str) -> str:
    units = character.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
    return "".join(f"\\u{unit}" for unit in units)

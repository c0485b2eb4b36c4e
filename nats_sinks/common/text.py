"""Keeps other people's text harmless in a log line or on a terminal."""


def printable(text: str, limit: int = 10_000) -> str:
    """Escape control and direction-changing characters, and cut what is longer than `limit`."""
    shown = text if len(text) <= limit else text[: limit - 3] + "..."
    if shown.isprintable():
        return shown
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in shown)

"""A body as a JSON value on one line, and back to the same bytes."""

from base64 import b64decode
from itertools import chain
from typing import Any, Literal

from msgspec import Raw

from nats_sinks.common.strictjson import NOT_JSON, decode, deeper_than, encode

Format = Literal["json", "text", "bytes", "encrypted", "excluded"]
Layout = tuple[str, str, str]
"""What a JSON body had besides its value: white space before it, its tabs and line ends, white space after."""

# jq 1.6 reads 256 levels, and counts an object as two.
MAX_JSON_LEVELS = 100
# Parsing takes up to 30 times a body's size in memory.
MAX_JSON_BYTES = 8 * 2**20

_SPACE = b" \t\r\n"
_BREAKS_TO_TABS = bytes.maketrans(b"\r\n", b"\t\t")
_ALL_BUT_BREAKS = bytes(set(range(256)) - set(b"\t\r\n"))
_LF, _CR = b"\n\r"


def _are_json(bodies: list[bytes]) -> bool:
    try:
        small = max(map(len, bodies), default=0) <= MAX_JSON_BYTES
        return small and not deeper_than(list(map(decode, bodies)), MAX_JSON_LEVELS + 1)
    except NOT_JSON:
        return False


def _are_bare(bodies: list[bytes]) -> bool:
    """On one line, with no white space around."""
    return list(map(bytes.strip, bodies)) == bodies and not any([_LF in body or _CR in body for body in bodies])  # noqa: C419


def need_no_encoding(bodies: list[bytes]) -> bool:
    """Whether `encode_body` would give each back as it is. Asking for many at once costs half as much."""
    return _are_bare(bodies) and _are_json(bodies)


def encode_body(body: bytes, sha256: str) -> tuple[Format, Raw, Layout | None]:
    if not _are_json([body]):
        return _wrap(body, sha256)
    if _are_bare([body]):
        return "json", Raw(body), None
    value = body.strip(_SPACE)
    # Valid JSON has tabs and line ends only between tokens, so a tab can stand in for each.
    before = body[: len(body) - len(body.lstrip(_SPACE))]
    breaks = value.translate(None, _ALL_BUT_BREAKS)
    layout = before.decode(), breaks.decode(), body[len(before) + len(value) :].decode()
    return "json", Raw(value.translate(_BREAKS_TO_TABS)), layout


def wrapper(payload_format: Format, content: str | bytes, **facts: Any) -> Raw:
    """The form that nats-sinks gives a body which is not JSON. Bytes become base64."""
    about = {
        "payload_encoding": "utf-8" if isinstance(content, str) else "base64",
        "payload_envelope_version": 1,
        "payload_format": payload_format,
        **facts,
    }
    return Raw(encode({"_nats_sinks": about, "payload": content}))


def _wrap(body: bytes, sha256: str) -> tuple[Format, Raw, None]:
    try:
        text = wrapper("text", body.decode(), sha256=sha256, size_bytes=len(body))
        if len(text) <= 2 * len(body) + 256:  # A control character takes six bytes to escape.
            return "text", text, None
    except UnicodeDecodeError:
        pass
    return "bytes", wrapper("bytes", body, sha256=sha256, size_bytes=len(body)), None


def decode_body(payload_format: Format, payload: Raw, layout: Layout | None) -> bytes:
    """The body as published; for an encrypted one, its ciphertext; for an excluded one, nothing."""
    if payload_format == "excluded":
        return b""
    if payload_format != "json":
        content: str = decode(payload)["payload"]
        return content.encode() if payload_format == "text" else b64decode(content)
    if layout is None:
        return bytes(payload)
    before, breaks, after = layout
    pieces = zip(bytes(payload).decode().split("\t"), [*breaks, after], strict=True)
    return (before + "".join(chain.from_iterable(pieces))).encode()

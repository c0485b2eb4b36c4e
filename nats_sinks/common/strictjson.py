"""JSON checks that a parser alone does not make."""

from gc import get_referents
from typing import Any

import msgspec

decode = msgspec.json.Decoder().decode
encode = msgspec.json.Encoder().encode

# What decoding raises for bad input. ValueError covers msgspec's own errors and invalid UTF-8.
NOT_JSON = (ValueError, RecursionError)


def deeper_than(value: object, levels: int) -> bool:
    """Whether parsed JSON has more than `levels` of nested arrays and objects."""
    level = [value]
    for _ in range(levels):
        # The children of a whole level in one C call, whatever the length of the strings.
        level = get_referents(*level)
        if not level:
            return False
    return any(isinstance(item, dict | list) for item in level)


def decode_objects(texts: list[bytes], *, levels: int) -> list[dict[str, Any]]:
    """Parse JSON objects that all parsers read alike. If any is not one, a ValueError says why, and quotes nothing.

    Each check is one call for the whole list, which is half the cost of a call for each object.
    """
    try:
        values = list(map(decode, texts))
    except NOT_JSON:
        raise ValueError("is not valid JSON") from None
    if not {dict}.issuperset(map(type, values)):
        raise ValueError("is not a JSON object")
    if deeper_than(values, levels + 1):
        raise ValueError(f"is nested more than {levels} levels deep")
    # A repeated key is dropped by parsing, so the object then encodes with fewer strings.
    again, given = encode(values), b"[%b]" % b",".join(texts)
    if again != given and _quotes(again) != _quotes(given):
        raise ValueError("repeats a key")
    return values


def _quotes(raw: bytes) -> int:
    """Count the quotes that open or close a string."""
    if ord("\\") in raw:
        raw = raw.replace(b"\\\\", b"").replace(b'\\"', b"")
    return raw.count(b'"')

"""NATS subject patterns: `*` is one token, and a last `>` is one or more."""

from itertools import zip_longest


def is_pattern(text: str) -> bool:
    tokens = text.split(".")
    return all(tokens) and ">" not in tokens[:-1] and not any(character.isspace() for character in text)


def is_literal(text: str) -> bool:
    return is_pattern(text) and not {"*", ">"} & set(text.split("."))


def matches(pattern: str, subject: str) -> bool:
    """Whether `pattern` takes a message's subject, in which `*` and `>` are ordinary tokens."""
    for wanted, token in zip_longest(pattern.split("."), subject.split(".")):
        if token is None or wanted not in ("*", ">", token) or (wanted == "*" and not subject):
            return False
        if wanted == ">":
            break
    return True


def covers(pattern: str, other: str) -> bool:
    """Whether `pattern` takes every subject that the pattern `other` takes."""
    return matches(pattern, other) and (pattern.split(".")[-1] == ">" or other.split(".")[-1] != ">")


def overlap(pattern: str, other: str) -> bool:
    """Whether some subject is taken by both patterns."""
    for left, right in zip_longest(pattern.split("."), other.split(".")):
        if left is None or right is None:
            return False
        if ">" in (left, right):
            break
        if left != right and "*" not in (left, right):
            return False
    return True

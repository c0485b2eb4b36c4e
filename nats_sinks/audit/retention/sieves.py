"""Ways to pass over most of many scopes at once. Each gives all that may cover a record, and perhaps some more.

A set of scopes is an integer with a bit for each, so that joining two costs next to nothing.
"""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import accumulate, groupby
from operator import itemgetter, xor

_TEXT_END = 16
"""So much of a text is searched for. Ids tend to differ at their ends."""
_FEW_TEXTS = 32


def as_bits(numbers: Iterable[int]) -> int:
    bits = 0
    for number in numbers:
        bits |= 1 << number
    return bits


def numbers_in(bits: int) -> Iterator[int]:
    while bits:
        lowest = bits & -bits
        yield lowest.bit_length() - 1
        bits ^= lowest


class ValueSieve:
    """The scopes that have one of some values."""

    def __init__(self) -> None:
        self.numbers: defaultdict[str, list[int]] = defaultdict(list)
        self._bits: dict[str, int] = {}

    def add(self, value: str, number: int) -> None:
        self.numbers[value].append(number)

    def having(self, values: Iterable[str]) -> int:
        bits = 0
        for value in self.numbers.keys() & values:
            if len(numbers := self.numbers[value]) == 1:  # As bits, these would take memory by the square.
                bits |= 1 << numbers[0]
            else:
                bits |= self._bits.get(value) or self._bits.setdefault(value, as_bits(numbers))
        return bits


class SubjectSieve:
    """The scopes with a pattern that takes a subject."""

    def __init__(self) -> None:
        self._patterns, self._starts = ValueSieve(), set[str]()

    def add(self, pattern: str, number: int) -> None:
        tokens = pattern.split(".")
        starts = list(
            accumulate(f".{token}" for token in (tokens[: tokens.index(">") + 1] if ">" in tokens else tokens))
        )
        self._starts.update(starts)
        self._patterns.add(starts[-1], number)

    def taking(self, subject: str) -> int:
        if not self._starts:
            return 0
        starts, open_ended = {""}, list[str]()
        for token in subject.split("."):
            open_ended += (f"{start}.>" for start in starts)
            starts = {f"{start}.{each}" for start in starts for each in (token, "*")} & self._starts
        return self._patterns.having([*starts, *open_ended])


class TextSieve:
    """The scopes with a text that is part of a longer one."""

    def __init__(self) -> None:
        self._ends = ValueSieve()

    def add(self, text: str, number: int) -> None:
        self._ends.add(text[-_TEXT_END:], number)

    @cached_property
    def _longest_at_each_place(self) -> re.Pattern[str]:
        return re.compile(f"(?=({_any_of(sorted(self._ends.numbers))}))")

    def within(self, text: str) -> int:
        if len(self._ends.numbers) <= _FEW_TEXTS:
            return self._ends.having([each for each in self._ends.numbers if each in text])
        found = set(self._longest_at_each_place.findall(text))
        return self._ends.having([each[:length] for each in found for length in range(1, len(each) + 1)])


def _any_of(texts: list[str]) -> str:
    """Return a pattern for sorted texts that branches letter by letter. A plain one would try each text in turn."""
    rests = groupby(filter(None, texts), itemgetter(0))
    branches = [re.escape(letter) + _any_of([text[1:] for text in group]) for letter, group in rests]
    if not branches:
        return ""
    return f"(?:{'|'.join(branches)}){'?' if '' in texts else ''}"


class WindowSieve:
    """The scopes whose window, by one clock, has a time."""

    def __init__(self, windows: dict[int, tuple[int | None, int | None]]) -> None:
        self.all = as_bits(windows)
        changes = sorted((at, number) for number, window in windows.items() for at in window if at is not None)
        from_the_start = as_bits(number for number, (since, _) in windows.items() if since is None)
        self._times = [at for at, _ in changes]
        self._open = list(accumulate((1 << number for _, number in changes), xor, initial=from_the_start))

    def open_at(self, at_ns: int) -> int:
        return self._open[bisect_right(self._times, at_ns)]

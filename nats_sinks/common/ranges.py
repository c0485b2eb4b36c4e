"""Sets of sequence numbers, as sorted lists of inclusive (first, last) pairs."""

from collections.abc import Iterable, Iterator

Range = tuple[int, int]


def merge(ranges: Iterable[Range]) -> list[Range]:
    merged: list[Range] = []
    for first, last in sorted(ranges):
        if merged and first <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(last, merged[-1][1]))
        elif first <= last:
            merged.append((first, last))
    return merged


def from_numbers(numbers: Iterable[int]) -> list[Range]:
    distinct = set(numbers)
    if distinct and max(distinct) - min(distinct) + 1 == len(distinct):
        return [(min(distinct), max(distinct))]
    rising = sorted(distinct)
    firsts = [number for number in rising if number - 1 not in distinct]
    lasts = [number for number in rising if number + 1 not in distinct]
    return list(zip(firsts, lasts, strict=True))


def holes(first: int, last: int, present: Iterable[Range]) -> list[Range]:
    """The numbers from `first` to `last` that are not in `present`."""
    found = []
    for start, end in [*merge(present), (last + 1, last + 1)]:
        if first <= min(start - 1, last):
            found.append((first, min(start - 1, last)))
        first = max(first, end + 1)
    return found


def without(ranges: Iterable[Range], others: Iterable[Range]) -> list[Range]:
    if not (ranges := merge(ranges)):
        return []
    first, last = ranges[0][0], ranges[-1][1]
    return holes(first, last, [*holes(first, last, ranges), *others])


def within(ranges: Iterable[Range], others: Iterable[Range]) -> list[Range]:
    ranges = merge(ranges)
    return without(ranges, without(ranges, others))


def count(ranges: Iterable[Range]) -> int:
    return sum(last - first + 1 for first, last in ranges)


def to_steps(rising: Iterable[int]) -> list[int]:
    """Encode numbers as how many to skip and how many to take, by turns: 5, 6, 7, 9 is [5, 3, 1, 1]."""
    steps, position = list[int](), 0
    for first, last in from_numbers(rising):
        steps += first - position, last - first + 1
        position = last + 1
    return steps


def from_steps(steps: list[int]) -> Iterator[int]:
    position = 0
    for skip, take in zip(steps[::2], steps[1::2], strict=True):
        yield from range(position + skip, position := position + skip + take)


def describe(ranges: list[Range], limit: int = 5) -> str:
    shown = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in ranges[:limit])
    return shown + (f" and {len(ranges) - limit} more ranges" if len(ranges) > limit else "")

"""Runs the fuzz targets without atheris."""

import re
from pathlib import Path
from random import Random

import pytest

from tests.fuzz.targets import TARGETS, seeds_of

_VALUE = re.compile(rb'(?<=[:=\[, ])("(?:[^"\\\n]|\\.)*"|-?[0-9.]+|null|true|false|\[[^][]*\]|\{[^{}]*\})')
_AWKWARD = [
    *b'null true 0 -1 1.5 1e400 inf nan [] {} [[]] [null] {"a":1} "" "a" "\\u0000" "\\ud800" "../.." "*" ">"'.split(),
    *(b"%d" % number for number in (2**31, 2**63 - 1, 2**63, -(2**63) - 1, 10**30)),
    *(b'"%b"' % text for text in (b"a" * 300, b"~nobody/a", b"\xc3\xa5\xe2\x80\xa8", b"\\n")),
    b"[" * 2000 + b"]" * 2000,
]
# These run whole commands.
_EDITS = {"site_files": 7, "selections": 20, "configs": 20, "packages": 40, "zips": 60, "cold_stubs": 100}


def edited(seed, random):
    """Change some bytes, or else a whole value, since most edits of JSON only break its syntax."""
    if random.random() < 0.5 and (values := list(_VALUE.finditer(seed))):
        start, end = random.choice(values).span()
        return seed[:start] + random.choice([*_AWKWARD, random.choice(values)[0]]) + seed[end:]
    start = random.randrange(len(seed))
    insert = random.choice(
        [b"", random.randbytes(1), b"\n", b"\0", b"9" * 30, seed[random.randrange(len(seed)) :][:20]]
    )
    return seed[:start] + insert + seed[start + random.choice([0, 1, 1, 8, len(seed)]) :]


@pytest.mark.parametrize("times", [1, pytest.param(100, marks=pytest.mark.long)])
@pytest.mark.parametrize("name", TARGETS)
def test_a_parser_holds_on_its_seeds_on_edits_of_them_and_on_what_fuzzing_found(name, times):
    target, random = TARGETS[name], Random(times)
    seeds, found = seeds_of(target), sorted(Path(__file__).with_name("found").glob(f"{name}-*"))
    for data in *seeds, *map(Path.read_bytes, found):
        target(data)
    for _ in range(_EDITS.get(name, 500) * times):
        target(edited(random.choice(seeds), random))

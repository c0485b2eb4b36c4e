"""Runs the command line with less memory than its input has bytes."""

import os
import resource
import sys

import pytest

from tests.support.site import cli

CAP = 512 * 2**20
HUGE = CAP + 2**24

needs_cap = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")


def capped(*arguments, code, most=CAP, **options):
    """Everything that the command said."""
    environment = os.environ | {"MALLOC_ARENA_MAX": "1"}  # Each arena reserves 64 MiB that it may never use.

    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (most, most))

    done = cli(*arguments, code=code, preexec_fn=cap, env=environment, **options)
    return done.stdout + done.stderr


def make_huge(path):
    """Add zeros, as a hole, which takes no disk."""
    with path.open("ab") as file:
        file.truncate(HUGE)
    return path

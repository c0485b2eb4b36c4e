"""The harness still runs, on us alone. Figures from so few messages mean nothing."""

import sys

import pytest
from click.testing import CliRunner

from benchmarks.__main__ import main

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the harness reads /proc")


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        ("shapes --only half-rejected-dlq", ["| half-rejected-dlq", "Rate / default"]),
        ("store --records 100 --factor 2 --only verify", ["200 records", "Rate / ingest", "Time / smaller store"]),
        ("store --records 100 --factor 1 --only export-jsonl --only export-common-value", ["Rate / export"]),
    ],
)
def test_a_tiny_run_prints_its_table_and_leaves_nothing(tmp_path, command, shown):
    result = CliRunner().invoke(main, [*command.split(), "--messages=20", "--rounds=1", f"--scratch={tmp_path}"])
    assert result.exit_code == 0, result.output
    assert all(text in result.stdout for text in shown), result.stdout
    assert not list(tmp_path.iterdir())

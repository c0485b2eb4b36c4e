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
        ("followers --only http-down", ["| http-down", "Rate / none"]),
        ("store --records 100 --factor 2 --only verify", ["200 records", "Rate / ingest", "Time / smaller store"]),
        ("store --records 100 --factor 1 --only export-jsonl --only export-common-value", ["Rate / export"]),
    ],
)
def test_a_tiny_run_prints_its_table_and_leaves_nothing(tmp_path, command, shown):
    result = CliRunner().invoke(main, [*command.split(), "--messages=20", "--rounds=1", f"--scratch={tmp_path}"])
    assert result.exit_code == 0, result.output
    assert all(text in result.stdout for text in shown), result.stdout
    assert not list(tmp_path.iterdir())


@pytest.mark.long
@pytest.mark.timeout(600)
def test_the_cliffs_benchmark_runs_on_every_axis(tmp_path):
    result = CliRunner().invoke(main, ["cliffs", "--scale=0.01", f"--scratch={tmp_path}"])
    assert result.exit_code == 0, result.output
    assert result.stdout.count("RSS / smaller store") == 7


@pytest.mark.long
def test_the_scale_benchmark_keeps_its_stores_and_uses_them_again(tmp_path):
    arguments = ["scale", "--records=0", "--segments=2", "--rounds=1", f"--keep={tmp_path}"]
    first, second = (CliRunner().invoke(main, arguments) for _ in range(2))
    assert (first.exit_code, second.exit_code) == (0, 0), first.output + second.output
    assert ("Filling" in first.stderr, "Filling" in second.stderr) == (True, False)
    assert "| verify --incremental" in second.stdout
    assert len(list(tmp_path.glob("segments-20/output/*.zst"))) >= 20

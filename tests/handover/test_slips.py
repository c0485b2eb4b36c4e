"""Slips at the terminal get a clear answer, and leave no content behind."""

from tests.audit.offline import OfflineSite, snapshot, tracked
from tests.evidence.helpers import run, write


def test_a_misplaced_output_is_refused_by_every_command(tmp_path, monkeypatch):
    site = OfflineSite(tmp_path)
    write(site.config, tracked(3))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "link").symlink_to(site.store)
    before = snapshot(tmp_path)
    places = {"-": "not stdout", "nowhere/out": "directory that exists", "store/out": "inside", "link/out": "inside"}
    for command in "package", "export", "prove", "report":
        for output, said in places.items():
            assert said in run(site, command, "--subject", ">", "-o", output, code=2).stderr
    assert "inside" in run(site, "export", "--format", "files", "-o", "store/new/out", code=2).stderr
    assert "--format csv" in run(site, "export", "-o", "out.CSV", code=2).stderr
    assert "--format parquet" in run(site, "export", "-o", "out.parquet", code=2).stderr
    run(site, "republish", "--subject", ">", "--to", "replay", "--rate", "1e-300", code=2)
    assert snapshot(tmp_path) == before
    run(site, "export", "--format", "jsonl", "-o", "meant.csv")


def test_counting_and_ordering_need_no_selection_and_show_their_clock(tmp_path):
    site = OfflineSite(tmp_path)
    write(site.config, tracked(3))
    assert run(site, "query-lineage", "--count").stdout == "3\n"
    for clock, year in ("jetstream", "2023"), ("stored", "20"):
        heading, first, *_ = run(site, "query-lineage", "--order", "newest", "--time", clock).stdout.splitlines()
        assert heading.startswith(clock.upper()) and first.startswith(year) and "m-3" in first
    assert not first.startswith("2023")

import json

import pytest

from campaign.full.checker import FAILURES
from campaign.full.leg import Settings
from campaign.full.run import run


@pytest.mark.long
def test_a_short_run_with_every_feature_on_passes_and_saves_its_verdict(tmp_path):
    only = "reroute_by_reload", "reroute_with_acks_lost", "retention_killed", "bucket_kill"
    result = run(Settings(1, 8000, 4, only=only), 1, 1, saved := tmp_path / "results.jsonl")
    assert result["problems"] == []
    counts = result["counts"]
    assert counts["records"] == counts["confirmed"] >= 8000
    assert not any(counts[name] for name in FAILURES)
    exercised = (
        "rerouted",
        "in_default",
        "in_secret",
        "in_tenant",
        "in_bulk",
        "receipts",
        "erased",
        "objects",
    )
    assert all(counts[name] for name in exercised)
    assert json.loads(saved.read_text())["so_far"]["counts"] == counts


@pytest.mark.long
@pytest.mark.parametrize(
    ("mutation", "fault", "failure"),
    [
        ("ignore-holds", "freeze", "wrongly_erased"),
        ("erase-early", "freeze", "wrongly_erased"),
        ("ignore-followers", "retention_with_followers_down", "wrongly_erased"),
        ("trust-unmarked", "freeze", "misrouted"),
        ("forget-old-routes", "reroute_with_acks_lost", "doubled"),
        # These streams keep what was ACKed, so the daemon heals the loss. It then refuses to erase until a review.
        ("ack-first", "reroute_in_outage", "not_erased"),
    ],
)
def test_a_broken_product_fails_the_run(mutation, fault, failure):
    result = run(Settings(3, 8000, 3, with_database=False, only=(fault,), mutation=mutation), 1, 1, None)
    assert result["counts"][failure], result
    assert not result["ok"]

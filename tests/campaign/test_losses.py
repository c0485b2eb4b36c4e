"""The campaign of losses passes on the product, and its checker fails each kind of wrong account."""

import pytest

from campaign.losses.checker import Published, Round, check
from campaign.losses.run import run

PUBLISHED = [Published(number, number + 1, True, 10, 20) for number in range(4)]


def gap(first, last, **changes):
    return {"sequences": [[first, last]], "exact": True, "after_ns": 5, "before_ns": 25} | changes


def findings(reported, *, stored=(0, 1), recorded=None, accepted=None, **changes):
    notices = [{"kind": "gap", "data": each} for each in (reported if recorded is None else recorded)]
    losses = [each | {"beyond": None, "accepted": accepted} for each in reported]
    coverage = {"losses": losses, "pending": 0, "passed_over": 0}
    round_ = Round(PUBLISHED, list(stored), set(), notices, notices, coverage, 1, False, True)
    return {kind for kind, _ in check(round_._replace(**changes))}


def test_a_right_account_passes():
    assert findings([gap(3, 4)]) == set()


@pytest.mark.parametrize(
    ("kind", "reported", "changes"),
    [
        ("unreported", [gap(3, 3)], {}),
        ("unreported", [gap(3, 4, after_ns=21)], {}),
        ("unreported", [gap(3, 4)], {"exit_code": 0}),
        ("unreported", [gap(3, 4)], {"accepted": {"authority": "earlier"}}),
        ("unrecorded", [gap(3, 4)], {"recorded": []}),
        ("false_gap", [gap(2, 4)], {}),
        ("vague", [gap(3, 4, exact=False)], {}),
        ("doubled", [gap(3, 4)], {"stored": (0, 1, 1)}),
        ("false_alarm", [], {"stored": (0, 1, 2, 3), "was_caught_up": True}),
    ],
)
def test_a_wrong_account_fails(kind, reported, changes):
    assert kind in findings(reported, **changes)


def test_a_short_run_reports_every_loss():
    result = run(1, 4, ["file"], ["overrun_while_down", "store_restored", "server_restored", "purge_after_stop"], None)
    assert (result["problems"], result["faults"]) == ([], 4)
    assert result["counts"]["lost"] > 0

"""Lengths of time, where a wrong unit would erase records early."""

import json

import pytest

from nats_sinks.common.times import parse_age, parse_duration
from tests.support.admit import MINIMAL
from tests.support.site import cli, numbered

DAY = 86_400


@pytest.mark.parametrize(
    ("seconds", "spellings"),
    [
        (6, ["6s", "6 S", "6 seconds"]),
        (360, ["6min", "6MIN", "6 Minutes"]),
        (3600, ["1h", "1 hour"]),
        (14 * DAY, ["14d", "2W", "2 weeks"]),
        (186 * DAY, ["6mo", "6Mo", "6 months"]),
        (366 * DAY, ["1y", "1 YEAR"]),
    ],
)
def test_units_are_read_in_any_case(seconds, spellings):
    assert {parse(text) for text in spellings for parse in (parse_duration, parse_age)} == {seconds * 10**9}


@pytest.mark.parametrize("keep", ["6m", "6M", " 6 m "])
def test_a_rule_that_keeps_for_a_bare_m_is_refused(tmp_path, keep):
    (path := tmp_path / "config.json").write_text(json.dumps(MINIMAL | {"retention": {"rules": [{"keep": keep}]}}))
    error = cli("validate", path, code=2).stderr
    assert "retention.rules[0].keep" in error and "6min for minutes, or 6mo for months" in error


def test_an_age_takes_a_lower_case_m_for_minutes(site):
    site.drain(numbered(2))
    assert parse_age("15m") == 900 * 10**9
    assert len(site.records("--since", "15m")) == len(site.records("--since", "1mo")) == 2
    assert site.records("--until", "15m") == []
    site.cli("export", "--since", "15M", code=2)

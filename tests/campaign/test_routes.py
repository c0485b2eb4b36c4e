from campaign.routes.run import run


def test_a_short_run_keeps_each_message_once_and_in_an_allowed_store():
    result = run(3, 3, ["file"], ["reroute_by_reload", "reroute_with_acks_lost", "reroute_in_outage"], None)
    assert result["problems"] == []
    assert result["counts"]["records"] >= result["counts"]["confirmed"] >= 4500
    assert all(result["counts"][name] for name in ("rerouted", "in default", "in secret", "in tenant", "letters"))

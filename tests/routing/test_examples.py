"""Runs the set-ups of examples/configs."""

import tomllib

from tests.developers.helpers import EXAMPLES
from tests.routing.test_commands import answer, run
from tests.routing.test_daemon import drain, marked, sequences
from tests.support.site import message, numbered


def use(site, name):
    site.settings = tomllib.loads((EXAMPLES / f"configs/{name}.toml").read_text())
    site.configure(nats={"url": site.server.url})


def test_each_of_two_tenants_has_its_own_store(site):
    use(site, "two-tenants")
    site.add_stream("TELEMETRY", ["telemetry.>"])
    drain(site, numbered(2, subject="telemetry.alpha.a") + numbered(3, subject="telemetry.beta.a"))
    assert [sequences(site, store, "TELEMETRY") for store in ("default", "beta")] == [[1, 2], [3, 4, 5]]
    assert answer(site, "coverage")["stored"] == answer(site, "verify")["records"] == 5
    assert answer(site, "retention plan", "--store", "beta")["rules"][1]["kept"] == 3


def test_only_what_is_marked_unclassified_reaches_the_files_and_the_dlq(postgres_site, monkeypatch):
    site, ours = postgres_site, postgres_site.settings["sink"]
    use(site, "classified")
    monkeypatch.setenv("CUSTODY_DB_PASSWORD", ours.get("password", ""))
    login = {key: ours[key] for key in ("dsn", "user", "table") if key in ours}
    site.configure(stores={"secret": site.settings["stores"]["secret"] | login})
    site.add_stream("MISSION", ["mission.>"])
    site.add_stream("REJECTS", ["rejects.mission"])
    sound = [marked(each, subject="mission.a")[0] for each in ("UNCLASSIFIED", "SECRET", "SECERT")]
    broken = [marked(each, subject="mission.a", metadata="{")[0] for each in ("UNCLASSIFIED", "SECRET")]
    drain(site, [*sound, message(subject="mission.a"), *broken])
    assert [sequences(site, store, "MISSION") for store in ("default", "secret")] == [[1, 5], [2, 3, 4, 6]]
    assert len(site.stream_messages("REJECTS")) == 1
    assert answer(site, "coverage")["stored"] == 4
    found, after = [], []
    while not found or found[-1]["next"]:
        found.append(answer(site, "query-lineage", "--where", "subject=mission.a", "--limit", 2, *after))
        after = ["--after", found[-1]["next"]]
    assert sorted(each["stream_sequence"] for page in found for each in page["records"]) == [1, 2, 3, 4, 5, 6]
    why = "--authority", "Court", "--reason", "Case 7"
    run(site, "hold add", "--classification", "SECRET", *why)
    assert answer(site, "erase", "--subject", ">", "--yes", *why, code=1)["stores"]["secret"]["held"] >= 2
    assert answer(site, "verify")["records"] == 6

import json
import shutil
import tomllib
from collections import Counter

from nats_sinks import check_event, load_config, read_records
from tests.developers.helpers import EXAMPLES, run_pytest
from tests.support.site import METADATA


def test_the_gateway_and_the_sink_pass_their_own_tests(tmp_path):
    assert "11 passed" in run_pytest(EXAMPLES, scratch=tmp_path)


def test_each_stores_config_stores_and_verifies(any_site, tmp_path, monkeypatch):
    site, ours = any_site, any_site.settings["sink"]
    shutil.copytree(EXAMPLES / "profiles", tmp_path / "profiles")
    site.settings = tomllib.loads((EXAMPLES / f"configs/{ours['type']}.toml").read_text())
    site.path = tmp_path / "configs/config.json"
    site.path.parent.mkdir()
    monkeypatch.setenv("CUSTODY_DB_PASSWORD", ours.get("password", ""))
    site.configure(nats={"url": site.server.url}, sink={key: ours.get(key) for key in ("dsn", "user", "table")})
    site.add_stream("MISSION", ["mission.>"])
    site.add_stream("REJECTS", ["rejects.mission"])
    site.cli("synth", "--profile", "parcel-scan", "--count", 10, "--fault", "malformed")
    site.drain()
    assert Counter(record.status for record in read_records(site.config)) == {"stored": 9, "quarantined": 1}
    assert site.json("verify")["records"] == 10


def test_the_profile_flags_a_warm_parcel_and_indexes_it():
    metadata = {"profile": "parcel-scan", "scan_id": "s", "parcel": "p", "scanner": "a", "number": 1}
    config = load_config(EXAMPLES / "configs/file.toml")
    record = check_event(config, "mission.a", b'{"celsius": 9}', {METADATA: json.dumps(metadata)})
    assert (record.status, record.flags, record.lineage) == ("stored", ("too_warm",), {"parcel_id": "p"})

import json
import re
import subprocess
from contextlib import suppress
from urllib.parse import urlencode

import pytest
import yaml

from tests.operations.helpers import DEPLOY, get, program, reserved_port, run, store_outage
from tests.support.site import message, wait_for

SHIPPED = DEPLOY / "prometheus"
RULES = yaml.safe_load((SHIPPED / "alerts.yml").read_text())["groups"][0]["rules"]


def test_every_alert_has_a_case_and_all_pass_promtool():
    run("promtool", "check", "config", "prometheus.yml", cwd=SHIPPED)
    run("promtool", "test", "rules", "alerts.test.yml", cwd=SHIPPED)
    tested = re.findall(r'alertname="(\w+)"', (SHIPPED / "alerts.test.yml").read_text())
    assert set(tested) == {rule["alert"] for rule in RULES}


@pytest.fixture
def query(address, tmp_path):
    """Asks a Prometheus that runs the shipped config, with shorter times."""
    config = (SHIPPED / "prometheus.yml").read_text().replace("15s", "1s").replace("127.0.0.1:9108", address)
    (tmp_path / "prometheus.yml").write_text(config)
    (tmp_path / "alerts.yml").write_text(re.sub(r"for: 1m", "for: 1s", (SHIPPED / "alerts.yml").read_text()))
    with reserved_port() as own:

        def query(expression):
            with suppress(ConnectionError):
                code, body = get(own, f"/api/v1/query?{urlencode({'query': expression})}")
                assert code in (200, 503), body
                return code == 200 and json.loads(body)["data"]["result"]

        options = ["--config.file=prometheus.yml", "--storage.tsdb.path=tsdb", f"--web.listen-address={own}"]
        with subprocess.Popen([program("prometheus"), *options], cwd=tmp_path) as process:
            try:
                yield query
            finally:
                process.kill()


def test_prometheus_scrapes_all_that_rules_and_dashboard_ask_for_and_alerts_on_a_store_outage(site, query, authority):
    standby = {"type": "file", "directory": "standby"}
    site.configure(metrics={"event_freshness_enabled": True}, followers={"standby": standby})
    site.configure(ledger={"timestamp_url": authority.url})
    site.publish([message(), message(metadata="{")])
    site.start()
    wait_for(lambda: query("nats_sinks_messages_acked_total == 2"), 60)
    alert = 'ALERTS{alertname="CustodyStoreUnavailable", alertstate="firing"}'
    assert query(alert) == []
    with store_outage(site):
        site.publish([message()])
        wait_for(lambda: query(alert), 60)
    wait_for(lambda: query(alert) == [], 60)

    panels = json.loads((DEPLOY / "grafana/dashboard.json").read_text())["panels"]
    for expression in (target["expr"] for panel in panels for target in panel["targets"]):
        assert query(expression.replace("$instance", ".*").replace("$__rate_interval", "5m")), expression
    selectors = re.findall(r"nats_sinks_\w+(?:\{.*?\})?", " ".join(rule["expr"] for rule in RULES))
    assert len(selectors) >= len(RULES) - 2
    assert [selector for selector in selectors if not query(selector)] == []

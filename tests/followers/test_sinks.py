import sys

import pytest

from nats_sinks import ConfigError, CustodyError, Outcome, Sink
from nats_sinks.config.followers import follower_model
from nats_sinks.config.sinks import sink_class
from tests.evidence.helpers import ask
from tests.followers.helpers import checks_of, drain, exported_lines
from tests.support.site import message, numbered


class Fickle(Sink):
    """Fails in each way once, and refuses the third record."""

    calls, lines, faults = [], [], []

    def start(self):
        self.calls.append("start")
        if self.calls.count("start") == 1:
            raise ConfigError("Not yet.")

    def write_batch(self, records):
        self.calls.append("write")
        if self.faults and isinstance(fault := self.faults.pop(), BaseException):
            raise fault
        self.lines += [each.line() for each in records if each.stream_sequence != 3]
        refused = Outcome("quarantined", "odd", "it quotes the content")
        return {at: refused for at, each in enumerate(records) if each.stream_sequence in (3, 5)}

    def stop(self):
        self.calls.append("stop")

    def probe(self):
        raise ValueError("it quotes a secret")


@pytest.fixture
def installed(tmp_path, monkeypatch):
    (package := tmp_path / "packages/fickle-1.dist-info").mkdir(parents=True)
    (package / "METADATA").write_text("Name: fickle\nVersion: 1\n")
    (package / "entry_points.txt").write_text(f"[nats_sinks.sinks]\nfickle = {__name__}:Fickle\n")
    monkeypatch.setattr(sys, "path", [*sys.path, str(package.parent)])
    yield
    sink_class.cache_clear()
    follower_model.cache_clear()


def test_an_installed_sink_follows_whatever_it_raises(site, installed):
    Fickle.faults += [CustodyError("Broken."), SystemExit(), StopIteration(), KeyError()]
    site.configure(followers={"other": {"type": "fickle"}}, delivery={"retry_backoff_max_ms": 10})
    drain(site, [*numbered(4), message(metadata="{")])
    assert Fickle.calls[:3] == ["start", "start", "write"] and Fickle.calls[-1] == "stop"
    assert Fickle.lines == [line for at, line in enumerate(exported_lines(site), 1) if at != 3]
    (refusal,) = ask(site, "followers")["refusals"]
    assert refusal["stream_sequence"] == 3 and "content" not in refusal["why"]
    assert checks_of(site, code=1)["follower other"]["detail"] == "followers.other: ValueError from the sink."
    site.configure(sink={"type": "fickle", "directory": None})
    with pytest.raises(ConfigError, match="keeps no log to follow"):
        _ = site.config

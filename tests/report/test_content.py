"""What the page holds, and what it must not."""

import re
import tracemalloc

import pytest
from msgspec.structs import replace

from nats_sinks.audit.report import charts
from nats_sinks.audit.report.history import MAX_PERIODS, History
from nats_sinks.audit.report.markings import Markings
from tests.coverage.events import caused, computed, reading, segment
from tests.evidence.helpers import run
from tests.handover.helpers import members
from tests.report.pages import Page, report
from tests.support.site import message

HOSTILE = '</td><script>alert(1)</script><img src=x onerror="alert(1)">{{7*7}}\u202e'


def test_values_appear_only_when_asked_for_and_bodies_never(offline):
    metadata = {"track_id": "hush-track", "note": "hush-note"}
    tracked = message(b'"hush-body"', id="hush-id", subject="events.hush-track", metadata=metadata)
    offline.write(
        [tracked, segment(1, 2, device="hush-device", boot="hush-boot"), message(metadata={"profile": "hush-profile"})]
    )
    offline.cli(
        "hold add", "--field", "event_id", "--value", "hush-held", "--authority", "A", "--reason", "On hush-held"
    )
    options = ("--offline", "--field", "track_id", "--value", "hush-track")
    page = report(offline, *options)
    assert "hush" not in page.html and "1 event with track_id (redacted)" in page["timeline"]
    shown = report(offline, *options, "--show-values").html
    names = ("track", "id", "device", "boot", "profile", "held", "note", "body")
    assert [name for name in names if f"hush-{name}" not in shown] == ["note", "body"]


def test_hostile_text_stays_text_and_the_page_refers_to_nothing(offline):
    offline.write([reading(0, HOSTILE), message(id=HOSTILE, metadata={"profile": HOSTILE, "track_id": HOSTILE})])
    offline.cli("hold add", "--subject", ">", "--authority", HOSTILE, "--reason", HOSTILE)
    page = report(offline, "--offline", "--show-values", "--field", "track_id", "--value", HOSTILE)
    for section in "producers", "quality", "retention", "timeline":
        assert HOSTILE[:-1] + r"\u202e" in page[section]
    assert not page.tags & {"script", "img", "link", "a", "iframe"} and "\u202e" not in page.html
    assert not page.attributes & {"src", "href", "style", "onerror"} and "url(" not in page.html


def test_the_timeline_is_in_the_order_of_making(offline):
    hours = {"second": 11, "first": 10}
    made = {name: {"Nats-Time-Stamp": f"2020-01-01T{hour}:00:00Z"} for name, hour in hours.items()}
    offline.write([message(b"{}", made[name], f"events.{name}", metadata={"track_id": "T-1"}) for name in made])
    timeline = report(offline, "--offline", "--field", "track_id", "--value", "T-1")["timeline"]
    assert timeline.index("10:00:00 events.first") < timeline.index("11:00:00 events.second")


def test_the_highest_classification_heads_the_report_and_the_package_and_no_rank_is_guessed(offline):
    def banners():
        (package := offline.directory / "case.zip").unlink(missing_ok=True)
        run(offline, "package", "--subject", ">", "-o", package)
        (packaged := offline.directory / "packaged.html").write_bytes(members(package)["report.html"])
        page = report(offline, "--offline", "--subject", ">")
        assert page["classification"] == Page(packaged)["classification"]
        return page

    others = {"Nats-Sinks-Labels": "red;eyes only", "Nats-Sinks-Priority": "flash"}
    markings = ["Restricted", "secret", "CONFIDENTIAL", "COSMIC", HOSTILE[:30]]
    offline.write([*(message(headers={"Nats-Sinks-Classification": each, **others}) for each in markings), message()])
    page = banners()
    assert page["classification"] == (
        f"Highest classification: SECRET . Also marked {HOSTILE[:30]} , COSMIC , of unknown rank. "
        "No marking on 1 record."
    )
    assert "events.test secret priority flash red eyes only" in page["timeline"] and "script" not in page.tags
    offline.configure(message_metadata={"classification": {"order": ["secret", "Cosmic"]}})
    assert "classification: Cosmic . Also marked" in banners()["classification"]

    flooded = Markings(offline.config)
    for marking in [*map(str, range(100)), "COSMIC", "0"]:
        flooded.add(marking)
    assert (flooded.highest, len(flooded.unranked), flooded.not_listed) == ("Cosmic", 20, 80)


def test_the_graph_has_each_link_once_and_hides_ids(offline):
    linked = [caused("hush-a", "hush-c", track_id="T"), caused("hush-b", "hush-a", track_id="T")]
    offline.write(
        [*linked, caused("hush-c", "hush-b"), computed("hush-d", "hush-b", "hush-gone"), caused("hush-alone")]
    )
    page = report(offline, "--offline", "--subject", ">")
    assert "hush" not in page.html and page.html.count("<path d=") == 5
    assert re.findall(r"(?:Cause|Input): \d", page["graph"]) == [
        "Cause: 4",
        "Cause: 2",
        "Cause: 3",
        "Input: 3",
        "Input: 1",
    ]
    shown = report(offline, "--offline", "--where", "track_id=T", "--show-values")["graph"]
    assert "hush-d" in shown and "hush-alone" not in shown


def test_long_lists_are_cut_and_say_so(offline):
    offline.write([reading(0, f"meter-{n}") for n in range(1000)])
    page = report(offline, "--offline", "--field", "event_type", "--value", "heat")
    assert "And 950 more" in page["producers"] and "there are more" in page["timeline"]
    assert len(page.html) < 150_000


@pytest.fixture
def record(offline):
    [plain] = offline.admit([message()])
    return lambda at, delay: replace(plain, jetstream_at_ns=int(at * 1e9), stored_at_ns=int((at + delay) * 1e9))


def test_history_loses_no_message_and_does_not_grow_with_them(record):
    history = History()
    tracemalloc.start()
    for n in range(20_000):
        history.add([record(n * 7919 % 20_000 * n, 1)])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 300_000 and 10 < len(history.in_order()) <= MAX_PERIODS
    assert sum(period.statuses.total() for _, period in history.in_order()) == 20_000


def test_delays_are_within_nine_percent_and_leave_out_clocks_that_are_ahead(record):
    history = History()
    for delay in [*range(1, 101), -5]:
        history.add([record(1000, delay)])
    overall = history.overall()
    assert 50 <= overall.delay_seconds(0.5) <= 54.6 and 95 <= overall.delay_seconds(0.95) <= 103.7
    assert history.ahead == 1


def test_marks_stand_where_their_axes_say_and_a_silence_breaks_the_line(record):
    history = History()
    for at, delay in [(0, 1), (0, 1), (1, 1), (3, 20)]:
        history.add([record(at, delay)])
    volume, freshness = charts.volume(history), charts.freshness(history)
    heights = {label: y for y, label in volume.y_ticks}
    assert [bar.y for bar in volume.bars] == [heights["2"], heights["1"], heights["1"]]
    places = {label: x for x, label in volume.x_ticks}
    assert volume.bars[-1].x < places["00:00:03"] < volume.bars[-1].x + volume.bars[-1].width
    heights = {label: y for y, label in freshness.y_ticks}
    assert heights["1 minute"] < freshness.dots[-1].y < heights["10 seconds"]
    assert freshness.lines["typical"].count("M") == 2

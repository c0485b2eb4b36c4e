import pytest

from nats_sinks.admission.lineage import ID_FIELDS
from tests.support.site import message


def query(site, field, value, *arguments):
    return site.json("query-lineage", "--field", field, "--value", value, *arguments)


def sequences(page):
    return [record["stream_sequence"] for record in page["records"]]


@pytest.mark.parametrize("field", ID_FIELDS)
def test_an_id_is_found_as_text_or_integer_or_in_a_list_at_the_top_or_under_correlation(offline, field):
    other = next(each for each in ID_FIELDS if each != field)
    found = [{field: "42"}, {field: 42}, {"correlation": {field: 42}}, {field: "x", "correlation": {field: "42"}}]
    found.append({field: ["x", "42"]})
    missed = [{other: "42"}, {field: "420"}, {field: 42.0}, {field: ["420"]}, {"deeper": {field: "42"}}]
    offline.write([message(b"42", id="42", metadata=each) for each in found + missed])
    assert sequences(query(offline, field, "42")) == [1, 2, 3, 4, 5]


def test_message_ids_and_subjects_match_exactly(offline):
    offline.write([message(subject="events.a", id="events.b"), message(subject="events.b"), message(id="events.bb")])
    assert sequences(query(offline, "message_id", "events.b")) == [1]
    assert sequences(query(offline, "subject", "events.b")) == [2]


def test_content_is_shown_only_when_asked_for(offline):
    metadata = {"track_id": "T-1", "place": "SECRET-PLACE"}
    offline.write([message(b'{"v":"SECRET-BODY","n":1.10}', {"X-Note": "SECRET-HEADER"}, metadata=metadata)])
    asked = ("query-lineage", "--field", "track_id", "--value", "T-1")
    table, page = offline.cli(*asked), offline.json(*asked)
    assert "EVENTS #1" in table.stdout
    assert "SECRET" not in table.stdout + table.stderr + str(page)
    assert page["records"][0]["mission_metadata_keys"] == ["place", "track_id"]
    shown = offline.cli(*asked, "--include-payload", "--format", "json").stdout
    assert ("SECRET-BODY" in shown, "1.10" in shown, "SECRET-PLACE" in shown) == (True, True, False)


def test_pages_are_oldest_first_and_say_when_there_is_more(offline):
    offline.fill(5, 7)
    first = query(offline, "track_id", "T-1", "--limit", 2)
    second = query(offline, "track_id", "T-1", "--limit", 2, "--after", first["next"])
    assert (sequences(first), first["has_more"]) == ([1, 4], True)
    assert (sequences(second), second["has_more"], second["next"]) == ([7, 10], False, None)


def test_a_time_range_includes_its_start_only_and_tests_the_chosen_clock(offline):
    offline.write([message(), message(), message(headers={"Nats-Time-Stamp": "2020-01-01T00:00:00Z"}), message()])
    span = ("--since", "2023-11-14T22:13:22Z", "--until", "2023-11-14T22:13:24Z")
    assert sequences(query(offline, "subject", "events.test", *span)) == [2]
    assert sequences(query(offline, "subject", "events.test", *span, "--time", "jetstream")) == [2, 3]
    assert sequences(query(offline, "subject", "events.test", "--since", "1h", "--time", "stored")) == [1, 2, 3, 4]


def test_a_table_escapes_what_a_publisher_wrote(offline):
    hostile = "a\x1b[2J\u202e\x9bb"
    offline.write([message(f'"{hostile[5:]}"'.encode(), {"Nats-Sinks-Classification": hostile}, id=hostile)])
    table = offline.cli("query-lineage", "--field", "subject", "--value", "events.test", "--include-payload").stdout
    assert table.count("\\u202e") == 3
    assert all(line.isprintable() for line in table.split("\n"))


def test_an_unknown_field_is_a_usage_error_that_lists_the_known_ones(offline):
    assert "track_id" in offline.cli("query-lineage", "--field", "trak_id", "--value", "1", code=2).stderr

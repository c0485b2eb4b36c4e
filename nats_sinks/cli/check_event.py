from pathlib import Path
from typing import Any, BinaryIO

import click

from nats_sinks.admission.routes import Router
from nats_sinks.admission.signatures import expected_statement
from nats_sinks.audit.retention.schedule import Schedule
from nats_sinks.cli.options import TEXT, with_config, with_format
from nats_sinks.cli.output import plural, print_json, say
from nats_sinks.config.base import read_text
from nats_sinks.config.model import Config
from nats_sinks.jetstream.messages import as_delivered, make_message
from nats_sinks.records.envelope import Delivery
from nats_sinks.testing.events import one_line, read_events
from nats_sinks.testing.synthetic import SUBJECT_ROOT

MAX_EVENT_FILE_BYTES = 32 * 2**20
MAX_BODY_BYTES = 64 * 2**20


@click.command()
@with_config
@click.argument("file", required=False, type=click.Path(allow_dash=True, path_type=Path))
@click.option("--subject", type=TEXT, help="For an event that names none.  [default: one that the consumer takes]")
@click.option("-H", "--header", "headers", type=TEXT, multiple=True, metavar="'NAME: VALUE'", help="Repeatable.")
@click.option("--metadata", type=TEXT, metavar="JSON|FILE", help="The mission metadata.")
@click.option("--body", type=click.File("rb"), metavar="FILE", help="The body, byte for byte.")
@with_format
def command(
    config: Config,
    file: Path | None,
    subject: str | None,
    headers: tuple[str, ...],
    metadata: str | None,
    body: BinaryIO | None,
    as_json: bool,
) -> None:
    """Say offline what would happen to an event, where, and why.

    FILE (or -) has one or more JSON objects with any of subject, headers, message_id, metadata, body and
    body_base64. Or give the parts as options. Exits 1 if an event would not be stored.

    \b
    Examples:
      nats-sink check-event nats-sink.toml event.json
      nats-sink check-event nats-sink.toml --subject mission.radar --metadata metadata.json --body body.json
    """
    if bool(file) == bool(headers or metadata or body) and (file or not subject):
        raise click.UsageError(
            "Give either FILE, or the event's parts with --subject, --header, --metadata and --body."
        )
    taken = (config.filters or [f"{SUBJECT_ROOT}.>"])[0]
    subject = subject or ".".join("event" if token in "*>" else token for token in taken.split("."))
    header = config.mission_metadata.header
    if file:
        text = read_text(Path("/dev/stdin") if str(file) == "-" else file, "the event file", MAX_EVENT_FILE_BYTES)
        messages = list(read_events(text, str(file), subject, header))
    else:
        if metadata and not metadata.lstrip().startswith(("{", "[")):
            metadata = read_text(Path(metadata), "the metadata file")
        if len(content := body.read(MAX_BODY_BYTES + 1) if body else b"") > MAX_BODY_BYTES:
            raise click.UsageError(f"The body is larger than {MAX_BODY_BYTES} bytes, the most that NATS allows.")
        try:
            pairs = [(name.strip(), value.strip()) for name, value in (each.split(":", 1) for each in headers)]
            line = one_line(metadata.encode()) if metadata else None
            messages = [make_message(subject, content, pairs, metadata=line, metadata_header=header)]
        except ValueError:
            raise click.UsageError(
                "Write a header as 'Name: value' on one line, and a subject without spaces."
            ) from None
    router, schedule = Router(config), Schedule(config.retention)
    verdicts = [_verdict(config, schedule, router, as_delivered(each)) for each in messages]
    if as_json:
        print_json(verdicts[0] if len(verdicts) == 1 else verdicts)
    else:
        _print(verdicts)
    raise SystemExit(any(verdict["status"] != "stored" for verdict in verdicts))


def _verdict(config: Config, schedule: Schedule, router: Router, delivery: Delivery) -> dict[str, Any]:
    subject = delivery.subject.decode()
    if not (sources := [source.source_name for source in config.by_source() if source.takes(subject)]):
        filters = ", ".join(pattern for source in config.by_source() for pattern in source.filters)
        detail = f"the {'consumers take' if config.sources else 'consumer takes'} only {filters}"
        return {"status": "ignored", "reason": "outside_filter", "detail": detail, "subject": subject}
    store, record = router.admit(delivery)
    rule = schedule.rule_for(record)
    signing = {}
    if record.reason and record.reason.startswith("signature_"):
        envelope = router.admissions[0].normalizer.envelope(delivery)
        signing["statement"] = expected_statement(config.message_authenticity, envelope)
    return {
        "status": record.status,
        "reason": record.reason,
        "detail": record.detail,
        "subject": subject,
        **({"sources": sources} if config.sources else {}),
        **({"store": store} if config.stores else {}),
        "message_id": record.message_id,
        "priority": record.priority,
        "classification": record.classification,
        "labels": record.labels_list,
        "flags": record.flags,
        "findable_by": sorted(record.lineage),
        "payload_format": record.payload_format,
        "signature_key_id": record.signature and record.signature.key_id,
        "encryption_key_id": record.encryption_key_id,
        "identity": "a repeat would be a duplicate or a collision" if record.identities else None,
        "artifact": "its object must be in the bucket" if record.artifact else None,
        "kept": rule.keep if rule else "forever",
        **signing,
    }


def _print(verdicts: list[dict[str, Any]]) -> None:
    for number, verdict in enumerate(verdicts, 1):
        why = f": {verdict['reason']}: {verdict['detail']}" if verdict["reason"] else ""
        flags = f", flagged {', '.join(verdict['flags'])}" if verdict.get("flags") else ""
        which = f"Event {number}" if len(verdicts) > 1 else "It"
        where = f" in {verdict['store']}" if "store" in verdict else ""
        say(f"{which} would be {verdict['status']}{where}{flags}{why}.", color="red" if why else "green")
        if statement := verdict.pop("statement", None):
            say("  It should have signed exactly these bytes:")
            say(f"  {statement}")
    if len(verdicts) > 1:
        return say(
            f"{plural(sum(bool(each['reason']) for each in verdicts), 'event')} of {len(verdicts)} would not be stored."
        )
    for name, value in list(verdicts[0].items())[3:]:
        if value:
            say(f"  {name.replace('_', ' '):<19}{value if isinstance(value, str) else ', '.join(value)}")
    return None

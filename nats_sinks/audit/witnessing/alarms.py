"""Whether a witness contradicts a store, by asking it now and by what the daemon was told."""

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from nats_sinks.audit.witnessing.entries import Attestations
from nats_sinks.audit.witnessing.remote import NotEnrolled, Rollback, Witness
from nats_sinks.config.witnesses import WitnessConfig
from nats_sinks.errors import CustodyError
from nats_sinks.store.reader import Reader
from nats_sinks.store.state import Alarm
from nats_sinks.store.store import Store


class Answers(NamedTuple):
    alarms: list[Alarm]
    unasked: dict[str, str]
    """By witness, why it could not say for every log."""


def saved_alarms(store: Store) -> list[Alarm]:
    """Return those that the daemon has raised, and that no discontinuity has settled."""
    with suppress(PermissionError):
        if (alarms := store.state.alarms()) and not store.is_copy:
            logs = set(store.storage.logs()) - store.closed_logs()
            return [alarm for alarm in alarms if alarm.log in logs]
    return []


def ask_witnesses(store: Store, reader: Reader, known: Attestations, witnesses: Iterable[WitnessConfig]) -> Answers:
    """Compare each log with what each witness has now. A copy may be behind that, so it is not compared."""
    answers = Answers([], {})
    for config in () if store.is_copy else witnesses:
        witness, closed = Witness(config, store.storage), store.closed_logs()
        by = witness.key.label
        for log, head in reader.heads.items():
            try:
                if log not in closed:
                    witness.compare(log, head, known.size(by, log))
            except Rollback as rollback:
                answers.alarms.append(Alarm(log, by, rollback.why))
            except CustodyError as error:
                answers.unasked[by] = str(error)
                if not isinstance(error, NotEnrolled):
                    break
    return answers


def each_once(*alarms: Alarm) -> list[Alarm]:
    """Keep the last of each log and witness."""
    return list({(alarm.log, alarm.by): alarm for alarm in alarms}.values())

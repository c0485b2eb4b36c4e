"""What `prove` and `package` share: saying which of their records no outsider has signed yet."""

from collections.abc import Mapping

from nats_sinks.cli.output import say
from nats_sinks.store.store import Store


def say_what_is_unwitnessed(store: Store, attested: Mapping[str, int], total: int) -> None:
    for by in store.config.ledger.attesters:
        if waiting := total - attested.get(by, 0):
            advice = (
                "A check that requires it will fail: make this again once `nats-sink status CONFIG` shows it up to date"
            )
            say(f"Not yet witnessed by {by}: {waiting:,} of {total:,}. {advice}.", color="yellow", err=True)

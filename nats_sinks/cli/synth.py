import asyncio
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from nats_sinks.admission.declaration import Declaration
from nats_sinks.admission.profiles import Profiles
from nats_sinks.admission.signatures import rules_for
from nats_sinks.cli.options import RATE, Parsed, with_config, with_format
from nats_sinks.cli.output import binary_stdout, plural, print_json, say
from nats_sinks.config.model import Config
from nats_sinks.testing.events import event_line
from nats_sinks.testing.signing import signed
from nats_sinks.testing.synthetic import FAULTS, Synthesizer
from nats_sinks.testing.traffic import send


def _faults(text: str) -> dict[str, float]:
    shares = {}
    for item in text.lower().split(","):
        name, _, share = map(str.strip, item.partition("="))
        (fault,) = (each for each in FAULTS if name in (each, each.removesuffix("s")))
        shares[fault] = float(share[:-1]) / 100 if share.endswith("%") else float(share or 0.05)
        if not 0 <= shares[fault] <= 1:
            raise ValueError
    return shares


_FAULT = Parsed("fault", _faults, f"one of {', '.join(FAULTS)}, and perhaps a share, as in stale=0.2 or stale=20%")


@click.command()
@with_config
@click.option("--profile", default="sensor-event-custody", show_default=True, help="Any profile that has an example.")
@click.option("--count", type=click.IntRange(1, 10**9), default=100, show_default=True)
@click.option("--rate", type=RATE, help="Messages a second.  [default: as fast as it can]")
@click.option("--size", type=click.IntRange(0, 64 * 2**20), default=0, help="Pad each body to this many bytes.")
@click.option("--seed", type=click.IntRange(0, 10**9), help="The same seed gives the same events.  [default: random]")
@click.option("--fault", "faults", type=_FAULT, multiple=True, help=f"{', '.join(FAULTS)}; 5%, or =SHARE. Repeatable.")
@click.option("--sign", is_flag=True, help="Sign each event, with the key of the config's rule for its subject.")
@click.option("--key-file", type=click.Path(path_type=Path), help="Sign with this Ed25519 private key.")
@click.option("--print", "only_print", is_flag=True, help="Print the events as `check-event` reads them; publish none.")
@with_format
def command(
    config: Config,
    profile: str,
    count: int,
    rate: float | None,
    size: int,
    seed: int | None,
    faults: tuple[dict[str, float], ...],
    sign: bool,
    key_file: Path | None,
    only_print: bool,
    as_json: bool,
) -> None:
    """Publish synthetic events on mission.synthetic.PROFILE.

    \b
    Examples:
      nats-sink synth nats-sink.toml --count 1000 --rate 200
      nats-sink synth nats-sink.toml --profile telemetry-segment --fault gaps --fault duplicates=0.1 --seed 7
    """
    known = {
        each.declared.name: each.declared for each in Profiles(config.mission_metadata).all if each.declared.example
    }
    if not (declared := known.get(profile) or known.get(profile.lower())):
        raise click.BadParameter(f"use one of {', '.join(sorted(known))}.", param_hint="--profile")
    shares = {fault: share for each in faults for fault, share in each.items()}
    if sum(shares.values()) > 1:
        raise click.BadParameter("the shares add up to more than 1.", param_hint="--fault")
    seed = random.randrange(10**6) if seed is None else seed
    maker = Synthesizer(declared, seed, size, config.mission_metadata.header)
    events = maker.events(count, shares)
    if sign or key_file:
        events = signed(events, config, maker.subject, key_file)
    if only_print:
        with binary_stdout() as stdout:
            for event in events:
                stdout.write(event_line(event.message) + b"\n")
        return
    result: dict[str, Any] = {"subject": maker.subject, "seed": seed} | asyncio.run(
        send(config, maker.subject, events, rate, size)
    )
    for caveat in _caveats(config, declared, result, is_signed=bool(sign or key_file)):
        say(caveat, color="yellow", err=True)
    if as_json:
        print_json(result)
        return
    made = "".join(f"; {number:,} {fault}" for fault, number in result["faults"].items())
    say(f"Published {plural(count, 'synthetic event')} on {maker.subject}, with seed {seed}{made}.")
    if result["dropped_by_stream"]:
        say(f"The stream dropped {result['dropped_by_stream']:,} as repeats of this seed. Use another.", color="yellow")


def _caveats(config: Config, declared: Declaration, result: dict[str, Any], *, is_signed: bool) -> Iterator[str]:
    """Why the daemon will not show what was asked for."""
    stream, faults = result.get("stream", config.nats.stream), result["faults"]
    sources = [source for source in config.by_source() if source.nats.stream == stream]
    if not any(source.takes(result["subject"]) for source in sources):
        filters = ", ".join(pattern for source in sources for pattern in source.filters)
        yield f"The consumer will not store these: it takes only {filters}."
    if not is_signed and rules_for(config.message_authenticity, result["subject"]):
        yield "These will be quarantined, as the config wants signatures. Add --sign."
    sinks = [config.sink, *config.stores.values()]
    has_identity = declared.identity or all(sink.idempotency.strategy == "message_id" for sink in sinks)
    if ("duplicates" in faults or "collisions" in faults) and not has_identity:
        yield "Repeats may count as new events unless sink.idempotency.strategy is `message_id`."
    if "gaps" in faults and not declared.series:
        yield f"`coverage` cannot see the gaps: {declared.name} declares no series. Try --profile telemetry-segment."

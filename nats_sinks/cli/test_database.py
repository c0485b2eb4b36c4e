import signal
from collections import Counter
from contextlib import closing
from pathlib import Path

import click

from nats_sinks.cli.options import TEXT, chosen, with_config, with_format
from nats_sinks.cli.output import print_json, say
from nats_sinks.config.load import load_config
from nats_sinks.config.model import Config
from nats_sinks.store.plugins import make_sink
from nats_sinks.store.trial import FEWEST_MESSAGES, Result

_CONFIG = click.Path(path_type=Path, readable=False)
_COLORS = {Result.PASS: "green", Result.FAIL: "red", Result.NOT_CHECKED: "yellow"}


@click.command()
@with_config
@click.option("--store", "store_name", type=TEXT, metavar="NAME", help="Which, if the config has several.")
@click.option("--writer", type=_CONFIG, metavar="CONFIG", help="A config with the daemon's login, to try its grants.")
@click.option("--auditor", type=_CONFIG, metavar="CONFIG", help="Likewise, with an auditor's.")
@click.option("--retention", type=_CONFIG, metavar="CONFIG", help="Likewise, with that of retention.")
@click.option(
    "--messages",
    type=click.IntRange(FEWEST_MESSAGES, 10**7),
    default=20_000,
    show_default=True,
    help="How many to write for the rate.",
)
@with_format
def command(config: Config, store_name: str | None, messages: int, as_json: bool, **logins: Path | None) -> None:
    """Try a database with all that the store does, in scratch tables.

    CONFIG's login must be able to create tables. It tries each statement, the grants, the query plans,
    a timed-out write and the rate, and then drops what it made. It uses neither NATS nor the real store.

    \b
    Example:
      nats-sink test-database owner.toml --writer nats-sink.toml
    """
    if config.stores and store_name is None:
        raise click.UsageError(f"The config has several stores. Give --store one of: {', '.join(config.store_names)}.")
    roles = {role: load_config(path) for role, path in logins.items() if path}
    roles = {role: chosen(each, store_name) if each.stores else each for role, each in roles.items()}
    trial = make_sink(chosen(config, store_name)).trial(roles, messages)
    if not as_json:
        say(f"Trying {trial.describe()}.")
    checks = []
    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the tables are still dropped.
    try:
        with closing(trial.run()) as running:
            for check in running:
                checks.append(check)
                if not as_json:
                    say(f"{check.name:<17} {check.result:<12} {check.detail}", color=_COLORS[check.result])
    finally:
        signal.signal(signal.SIGTERM, handler)
    counts = Counter(check.result for check in checks)
    if as_json:
        complete = not counts[Result.NOT_CHECKED]
        print_json({"ok": not counts[Result.FAIL], "complete": complete, "checks": [each._asdict() for each in checks]})
    else:
        say(f"{counts[Result.PASS]} passed, {counts[Result.FAIL]} failed, {counts[Result.NOT_CHECKED]} not checked.")
    raise SystemExit(1 if counts[Result.FAIL] else 0)

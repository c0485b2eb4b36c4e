import asyncio

import click

from nats_sinks.cli.options import with_config, with_format
from nats_sinks.cli.output import print_json, print_table
from nats_sinks.config.model import Config
from nats_sinks.daemon.preflight import check_live, check_offline
from nats_sinks.errors import CustodyError


@click.command()
@with_config
@with_format
def command(config: Config, as_json: bool) -> None:
    """Check, live, all that `run` needs of NATS, the disk and the store.

    It changes nothing: no consumer, key, table or file is made, and no message is
    taken or published. Run it as the daemon's user.

    \b
    Example:
      nats-sink test-sink nats-sink.toml
    """
    check_offline(config)
    checks = asyncio.run(check_live(config))
    failed = [check for check in checks if not check.ok]
    if as_json:
        print_json({"ok": not failed, "checks": [check._asdict() for check in checks]})
    else:
        rows = [(name, "ok", detail) if ok else (name, "FAILED", "see below") for name, ok, detail in checks]
        print_table(["check", "result", "detail"], rows, max_cell=500)
    if failed:
        raise CustodyError("\n".join(check.detail for check in failed))

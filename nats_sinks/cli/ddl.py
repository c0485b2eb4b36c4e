import re

import click

from nats_sinks.cli.options import Parsed, with_config
from nats_sinks.config.model import Config
from nats_sinks.store.plugins import make_sink


def _name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_$#]{0,62}", text):
        raise ValueError
    return text


_ROLE = Parsed("role", _name, "the name of a database user or role: letters, digits and underscores")
_TABLESPACE = Parsed("name", _name, "the name of a tablespace: letters, digits and underscores")


@click.command()
@with_config
@click.option("--writer", type=_ROLE, default="custody_writer", show_default=True, help="The daemon's user or role.")
@click.option("--auditor", type=_ROLE, default="custody_auditor", show_default=True, help="For reading.")
@click.option("--retention", type=_ROLE, default="custody_retention", show_default=True, help="For erasing.")
@click.option("--tablespace", type=_TABLESPACE, help="For the tables and their indexes, in place of the default.")
def command(config: Config, tablespace: str | None, **roles: str) -> None:
    """Print a database's tables, a view for people, and least-privilege grants, for a DBA.

    It does not connect. The users or roles must exist before the grants are applied.

    \b
    Example:
      nats-sink ddl nats-sink.toml --writer custody | psql custody
    """
    click.echo(make_sink(config).ddl(**roles, tablespace=tablespace), nl=False)

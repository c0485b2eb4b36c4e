import re

import click

from nats_sinks.cli.options import Parsed, chosen, with_config, with_store_name
from nats_sinks.cli.output import say
from nats_sinks.config.model import Config
from nats_sinks.store.contract import Sink
from nats_sinks.store.plugins import make_sink


def _name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_$#]{0,62}", text):
        raise ValueError
    return text


_ROLE = Parsed("role", _name, "the name of a database user or role: letters, digits and underscores")
_TABLESPACE = Parsed("name", _name, "the name of a tablespace: letters, digits and underscores")


@click.command()
@with_config
@with_store_name
@click.option("--writer", type=_ROLE, default="custody_writer", show_default=True, help="The daemon's user or role.")
@click.option("--auditor", type=_ROLE, default="custody_auditor", show_default=True, help="For reading.")
@click.option("--retention", type=_ROLE, default="custody_retention", show_default=True, help="For erasing.")
@click.option("--tablespace", type=_TABLESPACE, help="For the tables and their indexes, in place of the default.")
def command(config: Config, store_name: str | None, tablespace: str | None, **roles: str) -> None:
    """Print a database's tables, a view for people, and least-privilege grants, for a DBA.

    It does not connect. The users or roles must exist before the grants are applied.

    \b
    Example:
      nats-sink ddl nats-sink.toml --writer custody | psql custody
    """
    config, scripts = chosen(config, store_name), []
    for name in config.store_names if config.stores else ():
        sink = make_sink(config.for_store(name))
        if type(sink).ddl is not Sink.ddl:
            scripts.append(f"-- The store {name}\n{sink.ddl(**roles, tablespace=tablespace)}")
    if len(scripts) > 1:
        say("These are the tables of several stores. If they are in different databases, add --store.", err=True)
    click.echo("\n".join(scripts) or make_sink(config).ddl(**roles, tablespace=tablespace), nl=False)

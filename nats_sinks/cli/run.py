import click

from nats_sinks.cli.options import with_config
from nats_sinks.config.model import Config
from nats_sinks.daemon.process import serve


@click.command()
@with_config
@click.option("--drain", is_flag=True, help="Exit once what is in the stream now is stored, and followers have it.")
def command(config: Config, drain: bool) -> None:
    """Store messages until stopped.

    SIGTERM or Ctrl-C stores what is in hand and exits 0. SIGHUP applies a changed config.

    \b
    Examples:
      nats-sink run nats-sink.toml
      nats-sink run nats-sink.toml --drain
    """
    serve(config, click.get_current_context().params["config_file"], drain=drain)

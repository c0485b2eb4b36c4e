import os
from pathlib import Path

import click
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from nats_sinks.cli.options import with_config
from nats_sinks.cli.output import say
from nats_sinks.common.durable import replace_file
from nats_sinks.config.model import Config
from nats_sinks.errors import ConfigError, CustodyError
from nats_sinks.ledger.note import Signer, base64_text
from nats_sinks.store.state import State


@click.group()
def command() -> None:
    """Make keys for encryption and publishers, and rotate the signing key.

    \b
    Examples:
      nats-sink keys make encryption --output payload-1.key
      nats-sink keys make ed25519 --output gateway.key
      nats-sink keys show nats-sink.toml > signing.pub
      nats-sink keys rotate nats-sink.toml
    """


@command.command()
@click.argument("kind", type=click.Choice(["encryption", "hmac", "ed25519", "packager"], case_sensitive=False))
@click.option("-o", "--output", type=click.Path(path_type=Path), help="A new file, mode 0600, instead of stdout.")
def make(kind: str, output: Path | None) -> None:
    """Make a random key, in base64, for key_b64_file or key_b64_env.

    For ed25519 that is the publisher's private key. The public one, for the config, goes to stderr.
    A packager's key is for `package --sign-with`, and its public one goes to stderr too.
    """
    key = os.urandom(32)
    packager = Signer("packager", key)
    text = packager.secret_text() if kind == "packager" else base64_text(key)
    if output is None:
        click.echo(text)
    elif os.path.lexists(output):
        raise ConfigError(f"{output} exists, and a key that is overwritten is lost. Name a new file.")
    else:
        replace_file(output.absolute(), [f"{text}\n".encode()])
        say(f"Wrote {output}. Keep it secret, and back it up.", err=True)
    if kind == "packager":
        say(f"For verify-proof: --packager-key {packager.verifier}", err=True)
    if kind == "ed25519":
        public = Ed25519PrivateKey.from_private_bytes(key).public_key().public_bytes_raw()
        say(f'For message_authenticity: key_b64 = "{base64_text(public)}"', err=True)


@command.command()
@with_config
def show(config: Config) -> None:
    """Print the public keys that this store's checkpoints are checked with, one a line."""
    state = State(config.ledger)
    if not (keys := state.trusted_keys()):
        raise CustodyError(f"There is no key in {state.directory} yet. `nats-sink run CONFIG` makes one.")
    for key in keys:
        say(str(key))


@command.command()
@with_config
def rotate(config: Config) -> None:
    """Replace the signing key. Old evidence stays valid under the old public key, which is kept."""
    signer = State(config.ledger).rotate_signer()
    say(f"The new public key is {signer.verifier}")
    say("Give it to your auditors, and restart each daemon. The log then records the change.")
    if config.ledger.witnesses:
        say(
            "Witnesses refuse the new key until they have it: first send them what `nats-sink witnesses CONFIG` prints."
        )

"""Turns the config's secrets and certificates into nats-py's connection options."""

import re
from base64 import b32decode, b64encode
from binascii import crc_hqx
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from nats_sinks.config.base import read_text
from nats_sinks.config.tls import tls_context
from nats_sinks.config.transport import NatsConfig
from nats_sinks.errors import ConfigError

_SEED = re.compile(r"(?<!\S)SU[A-Z2-7]{56}(?!\S)")
_JWT = re.compile(r"USER JWT-*\s+([\w-]+\.[\w-]+\.[\w-]+)")


def login_options(config: NatsConfig) -> dict[str, Any]:
    """Reads every file and secret that the login needs, so that a bad one is a config error."""
    options: dict[str, Any] = {
        "user": config.user,
        "password": config.secret("password"),
        "token": config.secret("token"),
        "tls_handshake_first": config.tls_handshake_first,
        "tls_hostname": config.tls_server_name,
    }
    if config.creds_file:
        options |= _creds_options(config.creds_file)
    if config.nkey_seed_file:
        options["nkeys_seed_str"] = _read_seed(config.nkey_seed_file, "nats.nkey_seed_file")
    if config.tls_ca_file or config.tls_cert_file:
        options["tls"] = tls_context("nats", config.tls_ca_file, config.tls_cert_file, config.tls_key_file)
    return options


def _creds_options(path: Path) -> dict[str, Any]:
    """nats-py's own reader crashes or loops on an unusual file. Each login reads it anew, as JWTs expire."""

    def jwt() -> bytes:
        if not (found := _JWT.search(read_text(path, "nats.creds_file"))):
            raise ConfigError(f"nats.creds_file: {path} has no user JWT. Use a .creds file.")
        return found[1].encode()

    def sign(nonce: str) -> bytes:
        key = _decode_seed(_read_seed(path, "nats.creds_file"))[2:-2]
        return b64encode(Ed25519PrivateKey.from_private_bytes(key).sign(nonce.encode()))

    jwt()
    sign("")
    return {"user_jwt_cb": jwt, "signature_cb": sign}


def _decode_seed(seed: str) -> bytes:
    """Two bytes of prefix, the key, and a CRC-16 of both."""
    return b32decode(seed + "======")


def _read_seed(path: Path, key: str) -> str:
    if not (found := _SEED.search(read_text(path, key))):
        raise ConfigError(f"{key}: {path} has no user seed, which is 58 characters and starts with SU.")
    raw = _decode_seed(found[0])
    if crc_hqx(raw[:-2], 0) != int.from_bytes(raw[-2:], "little"):
        raise ConfigError(f"{key}: the seed in {path} fails its checksum. Copy it again.")
    return found[0]

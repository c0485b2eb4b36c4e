"""Loads the certificates that a section names."""

import ssl
from pathlib import Path

from nats_sinks.errors import ConfigError


def tls_context(section: str, ca_file: Path | None, cert_file: Path | None, key_file: Path | None) -> ssl.SSLContext:
    key = "tls_ca_file"
    try:
        context = ssl.create_default_context(cafile=ca_file)
        if cert_file:
            key = "tls_cert_file or tls_key_file"
            context.load_cert_chain(cert_file, key_file, password="")
    except OSError as error:
        raise ConfigError(f"{section}.{key}: cannot be loaded: {error}. Give a readable PEM file.") from None
    return context

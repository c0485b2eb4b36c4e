"""Config for the outsiders who attest the logs."""

from typing import Annotated

from pydantic import AfterValidator, PlainSerializer

from nats_sinks.config.base import Section, redact_url
from nats_sinks.config.followers import is_http_url
from nats_sinks.ledger.attestation import WitnessKey


def _url(text: str) -> str:
    if not is_http_url(text):
        raise ValueError("must be an address such as https://host/path, in ASCII and with no login")
    return text


def _witness_key(text: str) -> str:
    try:
        return str(WitnessKey.parse(text))
    except ValueError as error:
        raise ValueError(f"must be the key that the witness cosigns with, its `vkey`, but {error}") from None


Url = Annotated[str, AfterValidator(_url), PlainSerializer(redact_url)]


class WitnessConfig(Section):
    url: Url
    """Without the /add-checkpoint at its end."""
    key: Annotated[str, AfterValidator(_witness_key)]

    @property
    def verifier(self) -> WitnessKey:
        return WitnessKey.parse(self.key)


def each_once(witnesses: list[WitnessConfig]) -> list[WitnessConfig]:
    if len({each.key for each in witnesses}) < len(witnesses):
        raise ValueError("has a key twice. Give each witness once")
    return witnesses

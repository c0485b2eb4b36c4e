"""C2SP signed notes and checkpoints, with Ed25519. Bad input raises ValueError, saying what is wrong."""

import re
from base64 import b64decode, b64encode
from collections.abc import Iterable
from dataclasses import dataclass
from hashlib import sha256
from typing import Self

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

_ED25519 = b"\x01"
_PRIVATE = "PRIVATE+KEY+"
_KEY = re.compile(r"([^\s+]+)\+([0-9a-f]{8})\+(\S{44})")
_SIGNATURE = re.compile("\u2014 ([^\\s+]+) (\\S+)")
_CHECKPOINT = re.compile(r"([^\n]+)\n(0|[1-9][0-9]{0,18})\n(\S{44})\n(?:[^\n]+\n)*")
_MAX_SIGNATURES = 100


class UnknownKey(ValueError):
    """The note is well formed, but no trusted key signed it."""


def base64_text(data: bytes) -> str:
    return b64encode(data).decode()


def base64_bytes(text: str) -> bytes:
    """Accept one spelling only, so that no edit of the text goes unnoticed."""
    data = b64decode(text)
    if base64_text(data) != text:
        raise ValueError("it has malformed base64")
    return data


def _split_key(text: str, algorithm: bytes = _ED25519) -> tuple[str, str, bytes]:
    parts = _KEY.fullmatch(text)
    material = base64_bytes(parts[3]) if parts else b""
    if not parts or len(material) != 33:
        raise ValueError("it is not an Ed25519 key of the form name+id+base64")
    if material[:1] != algorithm:
        raise ValueError(f"its type is {material[0]}, where a log's key has 1 and a witness's 4")
    return parts[1], parts[2], material[1:]


class Verifier:
    """A public key. `str` gives the form that auditors pass around."""

    algorithm = _ED25519

    def __init__(self, name: str, public: bytes) -> None:
        self.name = name
        self.id = sha256(name.encode() + b"\n" + self.algorithm + public).digest()[:4]
        self.label = f"{name}+{self.id.hex()}"
        self.key = Ed25519PublicKey.from_public_bytes(public)

    @classmethod
    def parse(cls, text: str) -> Self:
        name, key_id, public = _split_key(text.strip(), cls.algorithm)
        verifier = cls(name, public)
        if verifier.id.hex() != key_id:
            raise ValueError("its id does not match its key")
        return verifier

    def __str__(self) -> str:
        return f"{self.label}+{base64_text(self.algorithm + self.key.public_bytes_raw())}"


class Signer:
    def __init__(self, name: str, seed: bytes) -> None:
        self._key = Ed25519PrivateKey.from_private_bytes(seed)
        self.verifier = Verifier(name, self._key.public_key().public_bytes_raw())

    @classmethod
    def generate(cls, name: str = "nats-custody") -> Self:
        return cls(name, Ed25519PrivateKey.generate().private_bytes_raw())

    @classmethod
    def parse(cls, text: str) -> Self:
        if not text.startswith(_PRIVATE):
            raise ValueError(f"it does not start with {_PRIVATE}")
        name, key_id, seed = _split_key(text.strip().removeprefix(_PRIVATE))
        signer = cls(name, seed)
        if signer.verifier.id.hex() != key_id:
            raise ValueError("its id does not match its key")
        return signer

    def secret_text(self) -> str:
        return f"{_PRIVATE}{self.verifier.label}+{base64_text(_ED25519 + self._key.private_bytes_raw())}"

    def signature(self, data: bytes) -> bytes:
        return self._key.sign(data)

    def sign(self, text: str) -> str:
        signature = self.verifier.id + self.signature(text.encode())
        return f"{text}\n{signature_line(self.verifier.name, signature)}"


def signature_line(name: str, signature: bytes) -> str:
    return f"\u2014 {name} {base64_text(signature)}\n"


@dataclass(frozen=True, slots=True)
class Checkpoint:
    origin: str
    size: int
    root: bytes

    def text(self) -> str:
        return f"{self.origin}\n{self.size}\n{base64_text(self.root)}\n"

    @classmethod
    def parse(cls, note: str) -> Self:
        """Read a note's checkpoint. This does not check who signed it: `verify_note` does."""
        lines = _CHECKPOINT.fullmatch(split_note(note)[0])
        if not lines or len(root := base64_bytes(lines[3])) != 32:
            raise ValueError("it is not a checkpoint: an origin, a size and a root hash, a line each")
        return cls(lines[1], int(lines[2]), root)


def split_note(note: str) -> tuple[str, list[tuple[str, bytes]]]:
    text, gap, block = note.rpartition("\n\n")
    lines = block.split("\n", _MAX_SIGNATURES)
    if not gap or lines.pop() or not lines:
        raise ValueError(f"it is not a signed note: text, an empty line, then 1 to {_MAX_SIGNATURES} signatures")
    signatures = []
    for line in lines:
        if not (parts := _SIGNATURE.fullmatch(line)):
            raise ValueError("it has a malformed signature line")
        signatures.append((parts[1], base64_bytes(parts[2])))
    return text + "\n", signatures


def verify_note(note: str, trusted: Iterable[Verifier]) -> Verifier:
    """Return a trusted key that signed the note. Signatures of unknown keys are ignored."""
    text, signatures = split_note(note)
    signed_by = None
    for verifier in trusted:
        for name, signature in signatures:
            if (name, signature[:4]) == (verifier.name, verifier.id):
                try:
                    verifier.key.verify(signature[4:], text.encode())
                except InvalidSignature:
                    raise ValueError(f"its signature by {verifier.label} is wrong") from None
                signed_by = verifier
    if signed_by is None:
        name, signature = signatures[0]
        raise UnknownKey(f"it is signed by {name}+{signature[:4].hex()}, which is not a trusted key")
    return signed_by

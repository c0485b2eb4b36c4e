"""File operations that survive a power cut. Everything is made private to its owner."""

import errno
import os
from collections.abc import Iterable
from pathlib import Path

PARTIAL_SUFFIX = ".partial"


def open_private(path: str | Path, flags: int) -> int:
    return os.open(path, flags, 0o600)


def sync_directory(path: Path) -> None:
    """A new or renamed file is durable only once its directory is."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_found(path: Path) -> None:
    """Call before relying on a name that was there already: its maker may have died, or failed, before its sync."""
    try:
        sync_directory(path.parent)
    except OSError as error:
        # We cannot have made a name in a directory that is closed to us, or on read-only media.
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS, errno.EINVAL):
            raise


def make_directory(path: Path) -> None:
    if path.is_dir():
        sync_found(path)
    else:
        make_directory(path.parent)
        path.mkdir(0o700, exist_ok=True)
        sync_directory(path.parent)


def write_all(descriptor: int, data: bytes | memoryview, offset: int) -> None:
    """A write may be short, as it is just before the disk is full."""
    written = 0
    while written < len(data):
        # The view has no name, or an error's traceback would keep the caller's buffer locked.
        written += os.pwrite(descriptor, memoryview(data)[written:], offset + written)


def replace_file(path: Path, chunks: Iterable[bytes]) -> None:
    """After a crash, `path` is either as it was or whole. The caller is its only writer."""
    partial = path.with_name(path.name + PARTIAL_SUFFIX)
    descriptor = open_private(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    try:
        offset = 0
        for chunk in chunks:
            write_all(descriptor, chunk, offset)
            offset += len(chunk)
        os.fsync(descriptor)
        partial.replace(path)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise
    finally:
        os.close(descriptor)
    sync_directory(path.parent)

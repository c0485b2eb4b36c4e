"""Says whether a write would work, without making one."""

import os
from pathlib import Path

from nats_sinks.errors import StoreUnavailable


def require_writable_directory(path: Path, setting: str) -> None:
    """Raise unless this user can add files to the directory, or can make it. `setting` names it in the error."""
    nearest = next(each for each in (path, *path.parents) if os.path.lexists(each))
    if not nearest.is_dir():
        raise StoreUnavailable(f"{setting}: {nearest} is not a directory. Move it away, or name another place.")
    _require_access(nearest, os.R_OK | os.W_OK | os.X_OK, setting)
    disk = os.statvfs(nearest)
    if disk.f_blocks and not (disk.f_bfree if os.geteuid() == 0 else disk.f_bavail):
        raise StoreUnavailable(f"{setting}: the disk of {nearest} is full. Make room.")


def require_writable_file(path: Path, setting: str) -> None:
    """Raise if the file is there, and this user cannot write to it."""
    if path.exists():
        _require_access(path, os.R_OK | os.W_OK, setting)


def _require_access(path: Path, mode: int, setting: str) -> None:
    if os.access(path, mode):
        return
    if os.statvfs(path).f_flag & os.ST_RDONLY:
        raise StoreUnavailable(f"{setting}: {path} is on a read-only file system. Mount it for writing.")
    raise StoreUnavailable(f"{setting}: this user cannot write to {path}. Fix its mode or owner.")

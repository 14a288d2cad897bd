"""Atomic file writes: a crash leaves either the previous file or the complete new one."""

import hashlib
import os
import stat
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl


@contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a binary file that replaces `path`, keeping its permissions, if the block succeeds.

    Temporary files that killed processes left while writing the same `path` are removed.
    """
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(
            f"cannot write {path}: the directory {target.parent} does not exist"
        )
    prefix = f".{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]}-"
    for stale_path in target.parent.glob(f"{prefix}*.partial"):
        _remove_if_unlocked(stale_path)
    existing = target.stat() if target.exists() else None
    # Only the owner has access until the file has the group of the one that it replaces.
    mode = 0o666 if existing is None else existing.st_mode & stat.S_IRWXU
    temporary_path, file = _create_locked_file(target.parent, prefix, mode)
    try:
        with file:
            if existing is not None:
                _copy_permissions(existing, temporary_path)
            yield file
            file.flush()
            os.fsync(file.fileno())
            if sys.platform == "win32":  # it cannot rename an open file
                file.close()
            temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


def _create_locked_file(directory: Path, prefix: str, mode: int) -> tuple[Path, BinaryIO]:
    """Create a file, locked until closed so that no concurrent writer removes it as stale."""
    while True:
        path = directory / f"{prefix}{uuid.uuid4().hex}.partial"
        file = open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode))  # noqa: SIM115
        if sys.platform != "win32":
            with suppress(OSError):  # on a file system without locks nothing is removed either
                fcntl.flock(file, fcntl.LOCK_EX)
        if path.exists():  # otherwise another writer removed it before it was locked
            return path, file
        file.close()


def _remove_if_unlocked(path: Path) -> None:
    with suppress(OSError):
        if sys.platform == "win32":  # it cannot delete an open file
            path.unlink()
        else:
            with path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                path.unlink()


def _copy_permissions(source: os.stat_result, path: Path) -> None:
    mode = stat.S_IMODE(source.st_mode)
    if sys.platform != "win32" and path.stat().st_gid != source.st_gid:
        try:
            os.chown(path, -1, source.st_gid)
        except OSError:  # the group's permissions would apply to another group
            mode &= ~stat.S_IRWXG
    if stat.S_IMODE(path.stat().st_mode) != mode:
        path.chmod(mode)

"""A size-bounded directory of byte strings that is private to the user and shared by processes.

Entries are machine code, so one is read only if no other user could have written it. Any failure of
the file system is a cache miss.
"""

import hashlib
import os
import stat
import sys
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from jaxsmooth.runtime.atomic_files import write_atomically

DIRECTORY_VARIABLE = "JAXSMOOTH_CACHE_DIR"
MAX_BYTES = 2**29
SUFFIX = ".program"
CHECKSUM_BYTES = hashlib.sha256().digest_size


def get_directory() -> Path | None:
    """The directory of the entries, or None if `DIRECTORY_VARIABLE` is set to the empty string."""
    parent = os.environ.get(DIRECTORY_VARIABLE, user_cache_path("jaxsmooth", appauthor=False))
    return Path(parent).expanduser() / "programs" if parent else None


def read_entry(key: str) -> bytes | None:
    """Return the payload stored under `key`, or None if it is absent, damaged or not private."""
    if (directory := get_directory()) is None:
        return None
    path = directory / f"{key}{SUFFIX}"
    try:
        if not _is_private(directory):
            return None
        with path.open("rb") as file:
            if not _is_owned(os.fstat(file.fileno())):
                return None
            checksum, payload = file.read(CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    with suppress(OSError):
        os.utime(path)  # eviction removes the least recently used entries
    return payload if checksum == _compute_checksum(key, payload) else None


def write_entry(key: str, payload: bytes) -> None:
    """Store `payload` under `key`, and evict entries beyond `MAX_BYTES`."""
    if (directory := get_directory()) is None:
        return
    with suppress(OSError):
        directory.mkdir(mode=stat.S_IRWXU, parents=True, exist_ok=True)
        if _is_private(directory):
            with write_atomically(directory / f"{key}{SUFFIX}") as file:
                file.write(_compute_checksum(key, payload) + payload)
            _evict_entries(directory)


def _evict_entries(directory: Path) -> None:
    entries = []
    for path in directory.glob(f"*{SUFFIX}"):
        with suppress(FileNotFoundError):  # another process has evicted it
            entries.append((path.stat(), path))
    total_bytes = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        total_bytes += status.st_size
        if total_bytes > MAX_BYTES:
            path.unlink(missing_ok=True)


def _compute_checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def _is_private(directory: Path) -> bool:
    status = directory.stat()
    # Windows reports no modes; its cache directory is inside the user's profile.
    is_shared = sys.platform != "win32" and status.st_mode & (stat.S_IRWXG | stat.S_IRWXO)
    return _is_owned(status) and not is_shared


def _is_owned(status: os.stat_result) -> bool:
    return sys.platform == "win32" or status.st_uid == os.geteuid()

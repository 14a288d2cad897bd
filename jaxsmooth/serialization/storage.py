"""Saving and loading results. Nothing is pickled, and loading runs no code from the file.

A file is an uncompressed zip of `state.json`, the arrays `0.npy`, `1.npy`, ... that it refers
to, and `header.json` with the format's number and the SHA-256 of each of those members. Files and
pickles of an older format pass through `migrations`.
"""

from __future__ import annotations

import hashlib
import io
import json
import os
import zipfile
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np

from jaxsmooth.runtime.atomic_files import write_atomically
from jaxsmooth.serialization.migrations import migrate_state
from jaxsmooth.serialization.packing import Packer, Unpacker
from jaxsmooth.serialization.schema import FORMAT

_HEADER_NAME, _STATE_NAME = "header.json", "state.json"
_CONSTRUCTORS: dict[str, Callable[[dict[str, Any]], Saved]] = {}  # by kind


class Saved:
    """A result that can be saved and pickled: `class Fit(Saved, kind="fit")`."""

    _kind: ClassVar[str]

    def __init_subclass__(cls, kind: str | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        if kind is not None:
            cls._kind = kind
            _CONSTRUCTORS[kind] = cls._load_state

    def _dump_state(self) -> dict[str, Any]:
        """Nested containers of scalars, arrays, pandas objects and other `Saved` results."""
        raise NotImplementedError

    @classmethod
    def _load_state(cls, state: dict[str, Any]) -> Self:
        """The inverse of `_dump_state`, for a state in the current format."""
        raise NotImplementedError

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Saved:
        """Pickles of format 1 call this method by name, with no format number."""
        return restore_result(1, cls._kind, state)

    def __reduce__(self) -> tuple[Any, ...]:
        return restore_result, (FORMAT, self._kind, self._dump_state())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write this result to a file that `jaxsmooth.load` reads.

        The write is atomic: if it is interrupted, an existing file is unchanged.

        Args:
            path: The file to create or replace. Its directory must exist.
        """
        packer = Packer(_dump_result)
        state = json.dumps(packer.pack(self), allow_nan=False).encode()
        with write_atomically(path) as file, zipfile.ZipFile(file, "w") as archive:
            digests = {_STATE_NAME: _write_member(archive, _STATE_NAME, state)}
            for i, array in enumerate(packer.arrays):
                buffer = io.BytesIO()
                np.save(buffer, array, allow_pickle=False)
                digests[f"{i}.npy"] = _write_member(archive, f"{i}.npy", buffer.getvalue())
            header = {"library": "jaxsmooth", "format": FORMAT, "sha256": digests}
            _write_member(archive, _HEADER_NAME, json.dumps(header).encode())


def load(path: str | os.PathLike[str]) -> Any:
    """Read a result that its `save` method wrote. Loading runs no code from the file.

    Args:
        path: A file saved by this or an earlier version of jaxsmooth.

    Returns:
        The saved fit, bootstrap, jackknife, cross-validation, batch of fits or study.

    Raises:
        ValueError: If the file is corrupt, was altered, or has a newer format.
    """
    with open(path, "rb") as file:
        try:
            return _read_archive(file)
        except ValueError as error:
            raise ValueError(f"Cannot load {os.fspath(path)!r}: {error}") from error
        except (LookupError, ArithmeticError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError(
                f"Cannot load {os.fspath(path)!r}: its contents were altered or are not valid "
                f"({error!r})"
            ) from error


def _read_archive(file: io.BufferedReader) -> Any:
    if not b"PK".startswith(file.read(2)):
        raise ValueError("it is not a file saved by jaxsmooth")
    try:
        archive = zipfile.ZipFile(file)
    except (zipfile.BadZipFile, NotImplementedError, OSError, ValueError):
        raise ValueError("the file is truncated or corrupt") from None
    if _HEADER_NAME not in archive.namelist():
        raise ValueError("it is not a file saved by jaxsmooth, or it is corrupt")
    header = json.loads(_read_member(archive, _HEADER_NAME))
    _check_format(header["format"])

    def read_verified(name: str) -> bytes:
        content = _read_member(archive, name)
        if hashlib.sha256(content).hexdigest() != header["sha256"][name]:
            raise ValueError(f"{name} was altered after saving: its checksum does not match")
        return content

    def read_array(i: int) -> np.ndarray:
        return np.lib.format.read_array(io.BytesIO(read_verified(f"{i}.npy")), allow_pickle=False)

    unpacker = Unpacker(read_array, partial(restore_result, header["format"]))
    return unpacker.unpack(json.loads(read_verified(_STATE_NAME)))


def _write_member(archive: zipfile.ZipFile, name: str, content: bytes) -> str:
    archive.writestr(zipfile.ZipInfo(name), content)  # no timestamp, so files are reproducible
    return hashlib.sha256(content).hexdigest()


def _read_member(archive: zipfile.ZipFile, name: str) -> bytes:
    try:
        return archive.read(name)
    except (zipfile.BadZipFile, zlib.error, KeyError, EOFError, OSError, RuntimeError) as error:
        raise ValueError(f"the file was altered or corrupt ({error})") from None


def _dump_result(value: object) -> tuple[str, dict[str, Any]]:
    if not isinstance(value, Saved):
        raise TypeError(
            f"Cannot save the {type(value).__name__} {value!r}. If it is a label in your data, "
            "convert its column or index to strings"
        )
    return value._kind, value._dump_state()


def restore_result(format_number: int, kind: str, state: dict[str, Any]) -> Saved:
    """Rebuild a result from its state. Pickles refer to this function by module and name."""
    _check_format(format_number)
    if kind not in _CONSTRUCTORS:
        raise ValueError(f"it holds a {kind!r}, which this version of jaxsmooth does not support")
    return _CONSTRUCTORS[kind](migrate_state(kind, format_number, state))


def _check_format(format_number: int) -> None:
    if format_number > FORMAT:
        raise ValueError(
            f"the result has format {format_number}, from a newer jaxsmooth; this one reads up to "
            f"format {FORMAT}. Upgrade jaxsmooth"
        )

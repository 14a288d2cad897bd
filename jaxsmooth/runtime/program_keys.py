"""Keys that identify a compiled program across processes, without tracing it."""

import dataclasses
import enum
import hashlib
import os
import pkgutil
import sys
from pathlib import Path
from types import FunctionType
from typing import Any

import jax
import jaxlib
import numpy as np
from jax.tree_util import PyTreeDef
from jaxlib.xla_client import get_topology_for_devices

# The packages whose code the key covers, by a hash or a version.
VERSIONED_PACKAGES = ("jaxsmooth", "jax", "jaxlib", "numpy", "builtins")


class UnversionedCodeError(Exception):
    """A program depends on an object that can change while its key stays the same."""


def _hash_source() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


# Computed on import, so that it describes the loaded code even if the package is then upgraded.
_SOURCE_HASH = _hash_source()


def compute_program_key(signature: tuple, device: Any) -> str | None:
    """Hash `signature` with the code and the hardware; None if it refers to a user's code."""
    try:
        description = describe_value(signature)
    except UnversionedCodeError:
        return None
    environment = (
        _SOURCE_HASH,
        (sys.version, jax.__version__, jaxlib.__version__, np.__version__),
        (device.id, get_topology_for_devices([device]).fingerprint()),  # includes CPU features
        os.environ.get("XLA_FLAGS"),
        sorted(jax.config.values.items()),
    )
    return hashlib.sha256(f"{description}{environment}".encode()).hexdigest()


def describe_value(value: Any) -> str:
    """Return text that determines `value`, given the versions of `VERSIONED_PACKAGES`.

    Raises:
        UnversionedCodeError: If `value` contains an object of any other package, or a closure.
    """
    if value is None or type(value) in (bool, int, float, str) or isinstance(value, np.dtype):
        return repr(value)
    parts: Any
    if isinstance(value, PyTreeDef):
        parts = [value.node_data(), *value.children()]
    elif isinstance(value, tuple | list):
        parts = value
    elif isinstance(value, enum.Enum):
        parts = [value.name]
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = dataclasses.fields(value)
        parts = [getattr(value, field.name) for field in fields if field.compare]
    else:
        return _get_import_path(value)
    return f"{_get_import_path(type(value))}({','.join(map(describe_value, parts))})"


def _get_import_path(value: Any) -> str:
    """The name under which a versioned package defines `value`, a class or a function."""
    if value is type(None):
        return "None"
    module = getattr(value, "__module__", None) or ""
    name = getattr(value, "__qualname__", None) or getattr(value, "__name__", "")
    if module.partition(".")[0] not in VERSIONED_PACKAGES or not name:
        raise UnversionedCodeError(value)
    try:
        if pkgutil.resolve_name(f"{module}:{name}") is value:
            return f"{module}:{name}"
    except (ImportError, AttributeError, ValueError):
        pass
    # A lambda, or a function that its decorator has replaced: the position identifies it.
    is_ours = isinstance(value, FunctionType) and value.__globals__["__name__"] == module
    if not is_ours or value.__closure__ or module.partition(".")[0] != "jaxsmooth":
        raise UnversionedCodeError(value)
    code = value.__code__
    position = (code.co_firstlineno, code.co_names, list(code.co_positions()))
    return f"{module}:{name}{position}{describe_value(value.__defaults__)}"

"""Annotations for pytrees whose leaves are NumPy or JAX arrays."""

from dataclasses import field
from typing import Any

AnyArray = Any  # NumPy's or JAX's


def static(**options: Any) -> Any:
    """A dataclass field that is part of a pytree's structure."""
    return field(metadata={"static": True}, **options)

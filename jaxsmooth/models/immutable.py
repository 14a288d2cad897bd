"""Results whose attributes cannot be rebound, and whose cached values are returned as copies."""

import copy
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import pandas as pd

Result = TypeVar("Result")


class Immutable:
    """Rejects assignment to a public attribute that already exists."""

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and (name in vars(self) or hasattr(type(self), name)):
            raise AttributeError(f"{type(self).__name__} is immutable: cannot assign to {name!r}")
        super().__setattr__(name, value)


def copy_result(value: Result) -> Result:
    """A copy of `value`, including the axes of a pandas object, which pandas' `copy` shares."""
    if not isinstance(value, pd.Series | pd.DataFrame):
        return copy.copy(value)
    copied = value.copy()
    copied.index = value.index.copy(deep=True)
    if isinstance(value, pd.DataFrame):
        copied.columns = value.columns.copy(deep=True)
    return copied


class cached_result(Generic[Result]):
    """A property that is computed once, and returns a new copy of that value on each access."""

    def __init__(self, compute: Callable[[Any], Result]) -> None:
        self.compute, self.__doc__ = compute, compute.__doc__
        self.cache_key = f"_cached_{compute.__name__}"

    def __get__(self, instance: Any, owner: type | None = None) -> Result:
        if instance is None:
            return self  # type: ignore[return-value]
        if self.cache_key not in vars(instance):
            vars(instance)[self.cache_key] = self.compute(instance)
        return copy_result(vars(instance)[self.cache_key])

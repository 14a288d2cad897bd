"""The names of a trial's outputs, and which of them describe the same estimand.

Nested keys are joined by dots, and array indices follow in brackets, as in "reml.coef[0]". One key
of a name gives its role: "reml.se[0]" or "reml.coef_se[0]" is that estimate's standard error.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

AUXILIARY_ROLES = ("se", "lower", "upper", "p_value", "status")
_ARRAY_INDEX = re.compile(r"\[[\d,]+\]$")


class OutputName(NamedTuple):
    """A name divided at one of its keys. `prefix` ends with a dot, unless it is empty."""

    prefix: str
    key: str
    suffix: str

    def has_role(self, role: str) -> bool:
        return f"_{self.key}".endswith(f"_{role}")


def flatten_outputs(outputs: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the name and value of each leaf of nested dicts and named tuples."""
    items = outputs if isinstance(outputs, Mapping) else outputs._asdict()
    for key, value in items.items():
        if is_nested(value):
            yield from flatten_outputs(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def is_nested(value: Any) -> bool:
    return isinstance(value, Mapping) or hasattr(value, "_asdict")


def remove_array_index(name: str) -> str:
    return _ARRAY_INDEX.sub("", name)


def split_at_each_key(name: str) -> list[OutputName]:
    return [
        OutputName(name[: key.start()], key.group(), name[key.end() :])
        for key in re.finditer(r"[^.]+", remove_array_index(name))
    ]


def find_role(name: str, roles: tuple[str, ...]) -> OutputName | None:
    """`name` divided at its first key that has one of `roles`."""
    splits = (split for split in split_at_each_key(name) if any(map(split.has_role, roles)))
    return next(splits, None)


def find_auxiliary_outputs(name: str, outputs: set[str], estimands: list[str]) -> dict[str, str]:
    """The output of each role for the estimate `name`, which is one of `estimands`.

    The bare role, such as "se", applies if the key is "estimate" or no other estimand could use it.
    """
    auxiliaries: dict[str, str] = {}
    for prefix, key, suffix in split_at_each_key(name):
        present = [role for role in AUXILIARY_ROLES if prefix + role + suffix in outputs]
        if present and (key == "estimate" or _count_siblings(prefix, suffix, estimands) == 1):
            auxiliaries |= {role: prefix + role + suffix for role in present}
        candidates = {role: f"{prefix}{key}_{role}{suffix}" for role in AUXILIARY_ROLES}
        auxiliaries |= {role: output for role, output in candidates.items() if output in outputs}
    return auxiliaries


def find_status_outputs(name: str, outputs: set[str]) -> set[str]:
    """The statuses that apply to `name`: those of its keys, and of the dicts that contain it."""
    candidates: set[str] = set()
    for prefix, key, suffix in split_at_each_key(name):
        stem = key.removesuffix("_p_value")
        for status in (f"{prefix}status", f"{prefix}{stem}_status"):
            candidates |= {status, status + remove_array_index(suffix), status + suffix}
    return candidates & outputs


def _count_siblings(prefix: str, suffix: str, estimands: list[str]) -> int:
    pattern = re.compile(f"{re.escape(prefix)}[^.]+{re.escape(suffix)}")
    return sum(bool(pattern.fullmatch(estimand)) for estimand in estimands)

"""Match a label across representations, such as "007" and 7, or a date and its text."""

import datetime
import math
import re
import unicodedata
from collections.abc import Hashable, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np

_NUMBER = re.compile(r"[-+]?(\d{1,40}\.?\d*|\.\d+)(e[-+]?\d{1,2})?", re.ASCII)
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d", re.ASCII)
_PARSED_TYPES = (int, float, datetime.datetime)
_BOOLEANS = {"false": 0, "true": 1}
_ROUNDING_TOLERANCE = 1e-14  # relative; spreadsheets and R write 15 significant digits


def normalize_text(label: Any) -> str:
    """`str(label)` in Unicode form NFC, without surrounding whitespace."""
    return unicodedata.normalize("NFC", str(label)).strip()


def fold_text(label: Any) -> str:
    """`str(label)` without case, width, spacing, invisible characters or final punctuation."""
    text = unicodedata.normalize("NFKC", str(label)).casefold()
    if text.isalnum():
        return text
    text = " ".join(text.split())
    if not text.isprintable():
        text = "".join(filter(str.isprintable, text))
    return text.rstrip(".,; ").lstrip()


def format_labels(labels: Sequence[Any]) -> str:
    """The labels joined by "and", with escapes if two of them would look identical."""
    texts = [repr(label) for label in labels]
    if len({normalize_text(text) for text in texts}) < len(texts):
        texts = [ascii(label) for label in labels]
    return " and ".join(texts)


def format_truncated_list(labels: Sequence[Any], max_count: int) -> str:
    """The first `max_count` labels joined by commas, with an ellipsis if there are more."""
    return ", ".join(map(repr, labels[:max_count])) + ", ..." * (len(labels) > max_count)


def match_equivalent_labels(name: str, known: list[Any], labels: list[Any]) -> list[int]:
    """The index in `known` of each of `labels` in another representation, or -1 for a new label.

    Raises ValueError for a label that is similar to known ones but not equivalent to exactly one.
    """
    keys = [_compute_key(label) for label in labels]
    candidates: dict[Hashable, list[int]] = {key: [] for key in keys}
    for index, key in enumerate(map(_compute_key, known)):
        if key in candidates:
            candidates[key].append(index)
    indices = []
    for label, key in zip(labels, keys, strict=True):
        similar = [i for i in candidates[key] if not _are_distinct_numbers(known[i], label)]
        equivalent = [i for i in similar if _are_equivalent(known[i], label)]
        if similar and len(equivalent) != 1:
            raise build_ambiguity_error(name, label, [known[i] for i in equivalent or similar])
        indices.append(equivalent[0] if equivalent else -1)
    return indices


def build_ambiguity_error(name: str, label: Any, candidates: list[Any]) -> ValueError:
    return ValueError(
        f"{name!r} has the label {label!r}, which is ambiguous: the model has the similar "
        f"level{'s' * (len(candidates) > 1)} {format_labels(candidates[:5])}. Use the model's "
        "spelling and dtype for the same level, or a distinct label for a new one"
    )


def _parse_label(label: Any) -> Any:
    """The number or datetime that `label` represents, or else its `fold_text`."""
    if isinstance(label, _PARSED_TYPES):
        return label
    text = fold_text(label.decode(errors="replace") if isinstance(label, bytes) else label)
    if text[:1].isalpha():
        return _BOOLEANS.get(text, text)
    if _NUMBER.fullmatch(text):
        number = Decimal(text)
        return int(number) if number == int(number) else float(number)
    if _ISO_DATE.match(text):
        with suppress(ValueError):
            return datetime.datetime.fromisoformat(text.upper())
    return text


def _compute_key(label: Any) -> Hashable:
    """A key that similar labels share: it ignores case, time zone and digits beyond float32."""
    value = _parse_label(label)
    if isinstance(value, datetime.datetime):
        return value.replace(tzinfo=None)
    if isinstance(value, float) and not value.is_integer():
        return float(np.float32(value))
    return value


def _are_distinct_numbers(first: Any, second: Any) -> bool:
    """Whether two labels with one key differ by more than rounding to float32 or to 15 digits."""
    first, second = _parse_label(first), _parse_label(second)
    if not isinstance(first, int | float) or first == second:
        return False
    is_rounded = float(np.float32(first)) in (first, second)
    return not is_rounded and not math.isclose(first, second, rel_tol=_ROUNDING_TOLERANCE)


def _are_equivalent(first: Any, second: Any) -> bool:
    """For labels with one key. Two strings may be different identifiers, as "1.1" and "1.10"."""
    if isinstance(first, str) and isinstance(second, str):
        return normalize_text(first) == normalize_text(second)
    value = _parse_label(first)
    return not isinstance(value, datetime.datetime) or value == _parse_label(second)

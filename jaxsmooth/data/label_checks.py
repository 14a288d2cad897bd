"""Checks for labels that were probably meant to identify one level but do not."""

import warnings
from collections.abc import Callable
from typing import Any

import pandas as pd

from jaxsmooth.data.columns import Data, get_column_names, read_columns
from jaxsmooth.data.encoder import Encoder
from jaxsmooth.data.label_matching import fold_text, format_labels, normalize_text
from jaxsmooth.data.model_frame import ModelFrame

_MISSING_MARKERS = frozenset({"NA", "N/A", "n/a", "NaN", "nan", "NULL", "null"})


def check_levels(encoder: Encoder, previous: Encoder | None = None, stacklevel: int = 3) -> None:
    """Reject levels that differ only by whitespace, Unicode form or type, and warn about typos.

    Loading does not call this, so a saved fit keeps its levels. A refit passes its `previous`
    encoder, and does not report a kind of problem that the same factor already had.
    """
    previous_levels = {} if previous is None else _collect_text_levels(previous)
    for name, labels in _collect_text_levels(encoder).items():
        accepted = previous_levels.get(name, [])
        if (blank := _find_blank_label(labels)) is not None and blank not in accepted:
            warnings.warn(
                f"{name!r} has the level {blank!r}, which is fitted like any other. If it marks "
                "missing values, replace it with None, or use read_csv(..., skipinitialspace=True)",
                stacklevel=stacklevel,
            )
        if not (similar := _find_duplicates(labels, fold_text)):
            continue
        identical = _find_duplicates(labels, normalize_text)
        if identical and not _find_duplicates(accepted, normalize_text):
            raise ValueError(
                f"{name!r} has the levels {format_labels(identical)}, which differ only by "
                "surrounding whitespace, Unicode form or type. Merge them with "
                ".astype('string').str.strip().str.normalize('NFC'), or rename one"
            )
        if not _find_duplicates(accepted, fold_text):
            warnings.warn(
                f"{name!r} has the levels {format_labels(similar)}, which differ only by case, "
                "spacing, character width, invisible characters or final punctuation. They are "
                "fitted as separate levels; if they are one level, use one spelling",
                stacklevel=stacklevel,
            )


def find_absent_random_columns(encoder: Encoder, new: Data) -> list[str]:
    """The columns that only the random terms read, and that `new` lacks."""
    formula = encoder.formula
    available = {*formula.get_predictor_columns(random=False), *get_column_names(new)}
    return [name for name in formula.get_predictor_columns() if name not in available]


def check_random_columns(encoder: Encoder, new: Data) -> None:
    """Raise ValueError, and offer `random=False`, if `new` lacks a column of a random term."""
    if absent := find_absent_random_columns(encoder, new):
        try:
            read_columns(new, absent)
        except ValueError as error:
            raise ValueError(
                f"{error}. Only the random effects need {absent}: pass random=False for the "
                "population's prediction"
            ) from None


def warn_if_no_group_matches(encoder: Encoder, frame: ModelFrame) -> None:
    """Warn about each grouping factor for which every row of `frame` has an unseen level."""
    if frame.missing is not None and frame.missing.all():
        return
    terms = zip(encoder.formula.randoms, encoder.random_levels, frame.randoms, strict=False)
    unmatched = {term.group: (term, levels) for term, levels, data in terms if data.codes.max() < 0}
    row = 0 if frame.missing is None else int(frame.missing.argmin())
    for group, (term, levels) in unmatched.items():
        example = {
            name: frame.columns.series[name].iloc[row : row + 1].tolist()[0]
            for name in encoder.formula.get_columns(term.factors)
        }
        warnings.warn(
            f"No label of {group!r} matches a level of the model, so no row gets that random "
            f"effect: row {row} has {example}, and the levels include {levels[:3].tolist()}. Check "
            "the column's dtype and spelling, or pass random=False for the population prediction",
            stacklevel=5,
        )


def _collect_text_levels(encoder: Encoder) -> dict[str, list[Any]]:
    """The levels of each fixed or grouping factor that can hold strings, by variable."""
    factors = dict(encoder.state.levels)
    series_levels = [] if encoder.series_levels is None else [encoder.series_levels]
    for levels in (*encoder.random_levels, *series_levels):
        margins = levels.levels if isinstance(levels, pd.MultiIndex) else [levels]
        factors |= {margin.name: margin for margin in margins}
    return {
        name: levels.tolist()
        for name, levels in factors.items()
        if levels is not None and levels.dtype.kind == "O"
    }


def _find_blank_label(labels: list[Any]) -> str | None:
    """A label that is empty, or a missing-value marker that padding hid from the CSV reader."""
    for label in labels:
        text = str(label).strip()
        if not text or (text in _MISSING_MARKERS and text != label):
            return label
    return None


def _find_duplicates(labels: list[Any], compute_key: Callable[[Any], str]) -> list[Any]:
    """The first two of the distinct `labels` that have the same key, or an empty list."""
    first_by_key: dict[str, Any] = {}
    for label in labels:
        if (first := first_by_key.setdefault(compute_key(label), label)) is not label:
            return [first, label]
    return []

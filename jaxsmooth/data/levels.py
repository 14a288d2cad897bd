"""Encode labels as integer codes into their levels."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from jaxsmooth.data.label_matching import build_ambiguity_error, match_equivalent_labels


def factorize(name: str, values: pd.Series) -> tuple[np.ndarray, pd.Index]:
    """int32 codes and the levels that occur, in a categorical's order or else sorted."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        codes, used = _factorize_integers(values.array.codes)
        levels = values.dtype.categories[used]
    elif isinstance(values.dtype, np.dtype) and values.dtype.kind == "i":
        codes, used = _factorize_integers(values.to_numpy())
        levels = pd.Index(used, copy=False)
    else:
        try:
            codes, levels = pd.factorize(values, sort=True)
        except TypeError as error:
            raise ValueError(f"The values of {name!r} cannot be used as labels: {error}") from None
    is_nullable = not isinstance(levels.dtype, np.dtype) and levels.dtype.kind in "iufb"
    if is_nullable or levels.dtype == object or isinstance(levels.dtype, pd.ArrowDtype):
        levels = pd.Index(levels.tolist(), tupleize_cols=False)  # to match plain labels later
    return codes.astype(np.int32, copy=False), levels.rename(name)


def match_levels(known: pd.Index, observed: pd.Index) -> np.ndarray:
    """Return the index in `known` of each `observed` level, in any representation, or -1."""
    if (known.dtype.kind == "b") != (observed.dtype.kind == "b"):
        known, observed = (i.astype(int) if i.dtype.kind == "b" else i for i in (known, observed))
    kinds = {known.dtype.kind, observed.dtype.kind}
    if known.dtype != observed.dtype and "f" in kinds and kinds <= set("fiu"):
        indices = _match_rounded(known, observed)
    elif known.dtype == observed.dtype or kinds <= set("iu"):
        indices = known.get_indexer(observed)
    else:  # as objects, or pandas would parse text such as "01/02/2024" by inferring its format
        indices = known.astype(object).get_indexer(observed.astype(object))
    if (unseen := indices < 0).any() and not kinds <= set("iu"):
        labels = observed[unseen].tolist()
        indices[unseen] = match_equivalent_labels(observed.name, known.tolist(), labels)
    return indices.astype(np.int32)


def _match_rounded(known: pd.Index, observed: pd.Index) -> np.ndarray:
    """`match_levels` for numbers, compared in the narrower floating-point dtype of the two."""
    floats = (levels.dtype for levels in (known, observed) if levels.dtype.kind == "f")
    dtype = min(floats, key=lambda dtype: dtype.itemsize)
    rounded_known, rounded_observed = known.astype(dtype), observed.astype(dtype)
    indices, _ = rounded_known.get_indexer_non_unique(rounded_observed)
    if len(indices) > len(observed):
        index = rounded_observed.isin(rounded_known[rounded_known.duplicated()]).argmax()
        candidates = known[rounded_known == rounded_observed[index]].tolist()
        raise build_ambiguity_error(observed.name, observed.tolist()[index], candidates)
    return indices


def cross_factors(
    factors: Sequence[tuple[np.ndarray, pd.Index]],
) -> tuple[np.ndarray, pd.Index]:
    """The codes and levels of an interaction: the combinations that occur, as a MultiIndex."""
    codes, levels = factors[0]
    if len(factors) == 1:
        return codes, levels
    margin_codes = [np.arange(len(levels))]
    for inner_codes, inner_levels in factors[1:]:
        codes, used = _factorize_integers(codes.astype(np.int64) * len(inner_levels) + inner_codes)
        outer, inner = np.divmod(used, len(inner_levels))
        margin_codes = [*(previous_codes[outer] for previous_codes in margin_codes), inner]
    margins = [levels for _, levels in factors]
    return codes, pd.MultiIndex(margins, margin_codes, names=[margin.name for margin in margins])


def match_crossed_levels(known: pd.Index, observed: pd.Index) -> np.ndarray:
    """`match_levels` for the levels that `cross_factors` returns."""
    if not isinstance(known, pd.MultiIndex):
        return match_levels(known, observed)
    pairs = zip(known.levels, observed.levels, observed.codes, strict=True)
    recoded = [match_levels(old, new)[codes] for old, new, codes in pairs]
    known_codes = pd.MultiIndex.from_arrays(known.codes)
    return known_codes.get_indexer(pd.MultiIndex.from_arrays(recoded)).astype(np.int32)


def _factorize_integers(integers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Codes into the sorted distinct values, by a lookup table if their range is narrow."""
    low, high = int(integers.min()), int(integers.max())
    if high - low > 4 * len(integers):
        codes, distinct = pd.factorize(integers, sort=True)
        return codes.astype(np.int32), distinct.astype(np.int64)
    shifted = integers.astype(np.intp, copy=False)
    shifted = shifted - low if low else shifted
    is_present = np.zeros(high - low + 1, bool)
    is_present[shifted] = True
    if is_present.all():
        return shifted.astype(np.int32), np.arange(len(is_present)) + low
    return (np.cumsum(is_present, dtype=np.int32) - 1).take(shifted), np.flatnonzero(
        is_present
    ) + low

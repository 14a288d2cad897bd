"""A formula's random terms: their columns, covariance structures and parameter indices."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxsmooth.core.design.sparsity import find_parent_codes
from jaxsmooth.core.model.builder import MAX_COLUMNS
from jaxsmooth.core.model.spec import RandomTermSpec
from jaxsmooth.core.random_effects.base import CovarianceStructure
from jaxsmooth.core.random_effects.curves import CurveCovariance
from jaxsmooth.core.random_effects.factors import DenseTerm, RandomFactors
from jaxsmooth.core.random_effects.registry import select_covariance_structure
from jaxsmooth.data.covariances import LevelCovariance
from jaxsmooth.data.encoder import Encoder
from jaxsmooth.data.model_frame import ModelFrame
from jaxsmooth.data.terms.random_curves import PENALIZED_NAME, get_curve_nullity
from jaxsmooth.fitting.columns.series import splits_series
from jaxsmooth.fitting.columns.whitening import (
    build_block_diagonal,
    compute_r_factor,
    find_dependent_columns,
)
from jaxsmooth.formula.parser import RandomTerm
from jaxsmooth.runtime.padding import get_padded_size

MAX_UNPADDED_GROUPS = 32
MIN_LARGE_COLUMNS = 129
MAX_VARIANCE_RATIO = 2e11
LOG_LAM_RANGE = np.array([-4.0, 1.0])  # relative to the log weight of an average group


class RandomEffectTerm(NamedTuple):
    label: str
    group: str
    names: list[str]
    levels: pd.Index  # those that have data
    whitening: np.ndarray  # lower triangular; its columns times this are the working columns
    mean_square: float  # of its working columns, times the mean variance of a known covariance
    structure: CovarianceStructure
    is_blocked: bool  # whether it belongs to the largest grouping factor
    start: int  # its first index among each group's effects if so, else among the ordinary columns
    covariance: LevelCovariance | None = None

    @property
    def deviation_names(self) -> list[str]:
        """The names of its standard deviations. A curve's penalized columns share the last."""
        count = self.structure.deviation_count
        return (
            self.names if count == len(self.names) else [*self.names[: count - 1], PENALIZED_NAME]
        )

    @property
    def lam_names(self) -> list[str]:
        if self.structure.parameter_count == 1:
            return [f"({self.label})"]
        return [f"{self.label}.{name}" for name in self.deviation_names]

    @property
    def rank(self) -> int:
        """The number of its working coefficients for each effect."""
        return len(self.levels) if self.covariance is None else self.covariance.root.shape[1]

    @property
    def stop(self) -> int:
        return self.start + len(self.names) * (1 if self.is_blocked else self.rank)

    def build_spec(self) -> RandomTermSpec:
        if self.covariance is None:
            return RandomTermSpec(self.whitening, len(self.levels), self.is_blocked)
        root, q = self.covariance.root, len(self.names)
        basis = root if q == 1 else np.kron(root, np.eye(q))
        return RandomTermSpec(
            self.whitening, len(root), False, basis, self.covariance.compute_residual_variances()
        )

    def compute_log_lam_range(self) -> np.ndarray:
        log_lam_range = np.log(self.mean_square / len(self.levels)) + LOG_LAM_RANGE
        if self.covariance is not None:  # the last column of the root has the largest eigenvalue
            root, weights = self.covariance.root, self.covariance.weights
            variances = np.diag(self.covariance.matrix)[: len(weights)]
            share = weights @ root[: len(weights), -1] ** 2 / (weights @ variances)
            log_lam_range[1] += np.log(share * len(self.levels))
        return np.tile(log_lam_range, (self.structure.parameter_count, 1))


@dataclass(frozen=True, eq=False)
class RandomEffects:
    """The parameters are the smooths' log λ, the scalar terms' log λ, and then θ."""

    terms: tuple[RandomEffectTerm, ...]

    @classmethod
    def from_data(
        cls, encoder: Encoder, frame: ModelFrame, column_count: int, penalty_count: int
    ) -> "RandomEffects":
        """The terms, indexed after the model's other columns and penalties."""
        parts = encoder.formula.randoms, encoder.random_names, encoder.random_levels
        effect_counts: Counter[str] = Counter()
        for term, names, levels in zip(*parts, strict=True):
            covariance = encoder.covariances.get(term.group)
            rank = len(levels) if covariance is None else covariance.root.shape[1]
            effect_counts[term.group] += len(names) * rank
        largest = _select_blocked_factor(encoder, frame, effect_counts)
        pairs = zip(encoder.formula.randoms, encoder.random_names, strict=True)
        options = [_select_structure(encoder, term, len(names)) for term, names in pairs]
        first_theta = penalty_count + sum(o.parameter_count for o in options if o.is_penalty)
        next_parameter = {True: penalty_count, False: first_theta}  # by `is_penalty`
        next_column = {True: 0, False: column_count}  # by `is_blocked`
        terms = []
        for term, names, levels, data, option in zip(*parts, frame.randoms, options, strict=True):
            structure = replace(option, first_index=next_parameter[option.is_penalty])
            if term.curve is None:
                whitening, mean_square = _whiten(term.label, names, data.values)
            else:  # its columns are already scaled
                whitening, mean_square = np.eye(len(names)), 1.0
            is_blocked, covariance = term.group == largest, encoder.covariances.get(term.group)
            if covariance is not None:
                levels = levels[: len(covariance.weights)]
                mean_square *= np.diag(covariance.matrix)[data.codes].mean()
            position = structure, is_blocked, next_column[is_blocked], covariance
            terms.append(
                RandomEffectTerm(
                    term.label, term.group, names, levels, whitening, mean_square, *position
                )
            )
            next_parameter[option.is_penalty] = structure.indices.stop
            next_column[is_blocked] = terms[-1].stop
        return cls(tuple(terms))

    @property
    def blocked(self) -> list[RandomEffectTerm]:
        return [term for term in self.terms if term.is_blocked]

    @property
    def ordinary(self) -> list[RandomEffectTerm]:
        return [term for term in self.terms if not term.is_blocked]

    @property
    def scalars(self) -> list[RandomEffectTerm]:
        """The terms whose parameters are λ."""
        return [term for term in self.terms if term.structure.is_penalty]

    @property
    def correlated(self) -> list[RandomEffectTerm]:
        """The terms whose parameters are θ."""
        return [term for term in self.terms if not term.structure.is_penalty]

    @property
    def group_count(self) -> int:
        """The largest factor's levels, padded so that similar data sets share a program."""
        count = len(self.blocked[0].levels) if self.blocked else 1
        return count if count <= MAX_UNPADDED_GROUPS else get_padded_size(count)

    @cached_property
    def factors(self) -> RandomFactors:
        dense_terms = tuple(
            DenseTerm(term.start, term.rank, term.structure)
            for term in self.correlated
            if not term.is_blocked
        )
        is_large = sum(term.stop - term.start for term in self.ordinary) >= MIN_LARGE_COLUMNS
        large_terms = tuple(term.structure for term in self.ordinary if is_large)
        diagonal_term = None
        if is_large and not self.blocked:
            first = max(self.terms, key=lambda term: term.rank)
            if first.covariance is not None and first.structure.size == 1:
                diagonal_term = DenseTerm(first.start, first.rank, first.structure)
        groups = tuple(term.structure for term in self.blocked)
        return RandomFactors(groups, dense_terms, large_terms, diagonal_term)

    def build_penalty_diagonals(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        """The scalar terms' penalties on `size` ordinary columns, and the correlated terms' 1s."""
        indices = np.arange(size)

        def build_mask(term: RandomEffectTerm) -> np.ndarray:
            return (term.start <= indices) & (indices < term.stop) & (not term.is_blocked)

        masks = []
        for term in self.scalars:
            parameters = term.structure.deviation_indices[(indices - term.start) % len(term.names)]
            count = term.structure.parameter_count
            masks += [build_mask(term) & (parameters == j) for j in range(count)]
        scalars = np.array(masks, float).reshape(-1, size)
        return scalars, sum(map(build_mask, self.correlated), np.zeros(size))

    def compute_log_lam_range(self) -> np.ndarray:
        ranges = [term.compute_log_lam_range() for term in self.scalars]
        return np.vstack([np.zeros((0, 2)), *ranges])

    def check_variance_ratio(self, frame: ModelFrame, params: np.ndarray) -> None:
        """Refuse fitted parameters under which the noise is lost in the groups' rounding error."""
        total_weight = frame.n if frame.weights is None else frame.weights.sum()
        for term in self.terms:
            factor = term.structure.build_factor(self.factors.compute_entries(params))
            ratio = term.mean_square * np.sum(factor**2) * total_weight / len(term.levels)
            if ratio > MAX_VARIANCE_RATIO:
                raise ValueError(
                    f"({term.label}): the response hardly varies within groups of {term.group!r}. "
                    f"The between-group variance is {ratio:.3g} times the sampling variance of a "
                    f"group mean; the limit is {MAX_VARIANCE_RATIO:g}. Aggregate data to one row "
                    f"for each level, or use C({term.group})."
                )

    def to_theta(self) -> np.ndarray:
        """The map from the θ of the whitened columns to lme4's."""
        maps = [term.structure.build_parameter_map(term.whitening) for term in self.correlated]
        return build_block_diagonal([np.zeros((0, 0)), *maps])


def _select_structure(encoder: Encoder, term: RandomTerm, size: int) -> CovarianceStructure:
    """The term's structure, with `first_index` 0."""
    if term.curve is None:
        return select_covariance_structure(size)(size, 0)
    return CurveCovariance(size, 0, get_curve_nullity(term.curve, encoder.state.transforms))


def _select_blocked_factor(
    encoder: Encoder, frame: ModelFrame, effect_counts: Counter[str]
) -> str | None:
    """The factor to eliminate first. Saved coefficients depend on this rule."""
    codes = {
        t.group: data.codes for t, data in zip(encoder.formula.randoms, frame.randoms, strict=True)
    }
    independent = {
        name: count
        for name, count in effect_counts.items()
        if name not in encoder.covariances and not splits_series(frame, codes[name])
    }
    related_count = max((effect_counts[name] for name in encoder.covariances), default=0)
    # Eliminating groups would fill the diagonal cross-products of a known covariance.
    if sum(independent.values()) <= related_count / 4:
        return None
    largest = max(independent, key=independent.__getitem__)
    # A factor that is too large to be dense must precede those that it is nested in.
    for name, count in sorted(independent.items(), key=lambda item: -item[1]):
        is_finer = (
            name != largest and count > MAX_COLUMNS and codes[name].max() > codes[largest].max()
        )
        if is_finer and find_parent_codes(codes[name], frame.n, codes[largest]) is not None:
            largest = name
    return largest


def _whiten(label: str, names: list[str], values: np.ndarray) -> tuple[np.ndarray, float]:
    """A whitening matrix, and the mean square of the whitened columns. One column is unchanged.

    The matrix is lower triangular, so that it maps one Cholesky factor to another.
    """
    upper = compute_r_factor(values[:, ::-1])
    if find_dependent_columns(upper, 1e-12).any():
        raise ValueError(
            f"({label}): the columns {names} are zero or collinear, so their variances cannot be "
            "estimated"
        )
    if len(names) == 1:
        return np.eye(1), float(upper[0, 0] ** 2)
    return np.linalg.inv(upper)[::-1, ::-1], 1.0

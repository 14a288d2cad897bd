"""The parametric and smooth columns of a model, learned from data and reused by a refit."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from jaxsmooth.core.bases.registry import load_basis
from jaxsmooth.core.bases.tensor_product import build_tensor_coefficients
from jaxsmooth.core.design.blocks import Block
from jaxsmooth.core.design.design_matrix import DesignMatrix
from jaxsmooth.core.model.builder import build_design, build_smooth_block
from jaxsmooth.core.model.spec import ColumnSpec, ModelColumns, SmoothSpec
from jaxsmooth.data.encoder import Encoder
from jaxsmooth.data.model_frame import ModelFrame
from jaxsmooth.fitting.columns.basis_selection import Margins, select_margins
from jaxsmooth.fitting.columns.side_constraints import apply_side_constraints
from jaxsmooth.fitting.columns.smooths import (
    SmoothPart,
    apply_penalty_options,
    build_smooth_columns,
)
from jaxsmooth.fitting.columns.whitening import (
    build_block_diagonal,
    find_aliased_columns,
    whiten_parametric,
)
from jaxsmooth.serialization import schema
from jaxsmooth.serialization.schema import State

SAMPLE_ROWS_PER_COLUMN = 50


class SmoothComponent(NamedTuple):
    """One curve or surface: a smooth term, or one level of its `by` factor."""

    label: str
    term: int  # its index among the formula's smooths
    level: int | None
    start: int  # its working columns
    stop: int


@dataclass(frozen=True, eq=False)
class DesignSpec:
    """The working columns: the parametric ones, centered and whitened, then each component's."""

    center: np.ndarray
    whitening: np.ndarray
    margins: Margins
    bases: tuple[np.ndarray, ...]  # for each term, the free coefficients of its working columns
    components: tuple[SmoothComponent, ...]
    diagonals: np.ndarray  # (J, p)
    log_lam_range: np.ndarray  # (J, 2)
    fixed_effect_functionals: np.ndarray  # (p, M)
    to_coef: np.ndarray  # (c, p)
    log_volume: float
    coef_names: list[str]
    lam_names: list[str]

    @classmethod
    def from_data(cls, encoder: Encoder, frame: ModelFrame) -> DesignSpec:
        terms = encoder.formula.smooths
        level_counts = [1 if levels is None else len(levels) for levels in encoder.by_levels]
        margins = select_margins(terms, frame, level_counts)
        center, whitening = whiten_parametric(encoder, frame)
        parts = []
        for i, (term, levels) in enumerate(zip(terms, encoder.by_levels, strict=True)):
            columns = build_smooth_columns(term, margins[i], frame.smooths[i])
            if levels is None:
                parts.append(SmoothPart(term.label, i, None, columns))
            else:
                labels = (f"{term.label}[{level}]" for level in levels)
                parts += [SmoothPart(label, i, j, columns) for j, label in enumerate(labels)]
        parts = [
            part._replace(
                columns=apply_penalty_options(terms[part.term], margins[part.term][0], part.columns)
            )
            for part in apply_side_constraints(terms, margins, parts, frame)
        ]
        spec = _assemble_spec(encoder, center, whitening, margins, parts, None)
        has_only_intercept = encoder.formula.fixed == ((),)
        if has_only_intercept and spec.unpenalized.sum() <= 2 and all(t.by is None for t in terms):
            return spec  # a centered function of x is independent of the intercept
        if (aliased := spec._find_aliased_columns(frame)).any():
            return _assemble_spec(encoder, center, whitening, margins, parts, aliased)
        return spec

    @property
    def size(self) -> int:
        return self.to_coef.shape[1]

    @property
    def unpenalized(self) -> np.ndarray:
        return np.count_nonzero(self.diagonals, axis=0) == 0

    @cached_property
    def local_bases(self) -> list[np.ndarray]:
        """For each term, the matrix that maps `build_block`'s columns to working columns."""
        matrices = map(build_tensor_coefficients, self.margins)
        return [
            (local @ basis.reshape(-1, local.shape[1], basis.shape[1])).reshape(-1, basis.shape[1])
            for local, basis in zip(matrices, self.bases, strict=True)
        ]

    @cached_property
    def column_spec(self) -> ColumnSpec:
        terms = [component.term for component in self.components]
        smooths = tuple(
            SmoothSpec(margins, self.local_bases[i], terms.count(i))
            for i, margins in enumerate(self.margins)
        )
        return ColumnSpec(self.center, self.whitening, smooths)

    def build_design(self, frame: ModelFrame) -> DesignMatrix:
        """The working columns at the rows of `frame`, in NumPy."""
        return build_design(self.column_spec, get_model_columns(frame)._replace(randoms=()))

    def build_block(self, frame: ModelFrame, term: int, margin: int = 0, deriv: int = 0) -> Block:
        """A term's local columns at the rows of `frame`, or their derivatives in one margin."""
        data = frame.smooths[term]
        return build_smooth_block(self.column_spec.smooths[term], data, margin, deriv)

    def get_coef_indices(self, component: SmoothComponent) -> np.ndarray:
        """The indices in `coef_names` of a component's reported coefficients."""
        first, columns = len(self.center), slice(component.start, component.stop)
        return first + np.flatnonzero(self.to_coef[first:, columns].any(axis=1))

    def compute_from_coef(self) -> np.ndarray:
        """The matrix that maps the reported coefficients to the working ones."""
        if len(self.to_coef) == self.size:
            return np.linalg.inv(self.to_coef)
        orthonormal, upper = np.linalg.qr(self.to_coef)
        return np.linalg.solve(upper, orthonormal.T)

    def _find_aliased_columns(self, frame: ModelFrame) -> np.ndarray:
        """A mask of the smooths' unpenalized columns that earlier ones span, as in `x + s(x)`."""
        aliased = np.zeros(self.size, bool)
        if not self.components:
            return aliased
        design, selector = self.build_design(frame), build_selection_matrix(self.unpenalized)
        # Independence on a subset of the rows implies independence on all of them.
        sample_step = max(frame.n // (SAMPLE_ROWS_PER_COLUMN * max(selector.shape[1], 1)), 1)
        for step in dict.fromkeys([sample_step, 1]):
            rows = design.map_rows(lambda values, step=step: values[::step], 0)  # type: ignore[misc]
            aliased[self.unpenalized] = find_aliased_columns(rows.multiply(selector))
            if not aliased.any():
                break
        aliased[: len(self.center)] = False
        return aliased

    def to_state(self) -> State:
        margins = [[basis.to_state() for basis in bases] for bases in self.margins]
        components = list(map(tuple, self.components))
        return schema.DESIGN_SPEC.dump(self, margins=margins, pieces=components)

    @classmethod
    def from_state(cls, state: State) -> DesignSpec:
        margins = tuple(tuple(map(load_basis, bases)) for bases in state["margins"])
        components = tuple(SmoothComponent(*fields) for fields in state["pieces"])
        return cls(**schema.DESIGN_SPEC.load(state, margins=margins, pieces=components))


def get_model_columns(frame: ModelFrame) -> ModelColumns:
    """The predictors of `frame`, as `build_model` takes them."""
    return ModelColumns(frame.fixed, frame.smooths, frame.randoms, frame.offset, frame.series)


def build_selection_matrix(mask: np.ndarray) -> np.ndarray:
    """The columns of the identity matrix at which `mask` is true."""
    return (np.arange(len(mask))[:, None] == np.flatnonzero(mask)).astype(float)


def _assemble_spec(
    encoder: Encoder,
    center: np.ndarray,
    whitening: np.ndarray,
    margins: Margins,
    parts: list[SmoothPart],
    aliased: np.ndarray | None,
) -> DesignSpec:
    """Concatenate the parametric columns and those of `parts`, and drop the `aliased` ones."""
    parametric_count, smooths = len(center), [part.columns for part in parts]
    starts = np.cumsum([parametric_count, *(smooth.basis.shape[1] for smooth in smooths)])
    kept = np.ones(starts[-1], bool) if aliased is None else ~aliased
    diagonals = build_block_diagonal(
        [np.zeros((0, parametric_count)), *(s.diagonals for s in smooths)]
    )
    unpenalized = np.count_nonzero(diagonals, axis=0) == 0
    functionals, null_indices = build_selection_matrix(unpenalized), np.cumsum(unpenalized) - 1
    parametric = whitening - np.outer(np.arange(parametric_count) == 0, center @ whitening)
    to_coef = build_block_diagonal([parametric, *(smooth.to_coef for smooth in smooths)])

    names: list[str | None] = list(encoder.fixed_names)  # None for a row of `to_coef` to drop
    lam_names, components = [], []
    bases: list[list[np.ndarray]] = [[] for _ in margins]
    for (label, index, level, smooth), (start, stop) in zip(parts, pairwise(starts), strict=True):
        term, basis, columns = encoder.formula.smooths[index], margins[index][0], slice(start, stop)
        null_columns = null_indices[columns][unpenalized[columns]]
        functionals[columns, null_columns] = smooth.fixed_effects[1:].T
        first_row = len(names)
        suffixes = basis.format_coefficient_names(term.variables[0], len(smooth.to_coef))
        names += [f"{label}.{suffix}" for suffix in suffixes]
        if basis.reports_intercept and term.by is None and encoder.has_intercept:
            to_coef[0] += to_coef[first_row]
            functionals[columns, 0], names[first_row] = smooth.fixed_effects[0], None
        lam_names += [label + suffix for suffix in smooth.penalty_suffixes]
        bounds = int(kept[:start].sum()), int(kept[:stop].sum())
        components.append(SmoothComponent(label, index, level, *bounds))
        bases[index].append(smooth.basis[:, kept[columns]])

    whitening_logdet = np.log(np.abs(np.diag(whitening))).sum()
    return DesignSpec(
        center,
        whitening,
        margins,
        tuple(map(build_block_diagonal, bases)),
        tuple(components),
        diagonals[:, kept],
        np.vstack([np.zeros((0, 2)), *(smooth.log_lam_range for smooth in smooths)]),
        functionals[kept][:, kept[unpenalized]],
        to_coef[[name is not None for name in names]][:, kept],
        float(sum(smooth.log_volume for smooth in smooths) - 2 * whitening_logdet),
        [name for name in names if name is not None],
        lam_names,
    )

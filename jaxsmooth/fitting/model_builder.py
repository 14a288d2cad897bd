"""The `ModelSpec` of a formula on one data set, and the arrays that its compiled fit takes."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd

from jaxsmooth.core.design.blocks import DenseBlock, IndicatorBlock, ProductBlock
from jaxsmooth.core.design.design_matrix import UNCHUNKED_ROWS, DesignMatrix
from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.design.sparsity import Sparsity
from jaxsmooth.core.model.builder import (
    build_design,
    build_model,
    build_random_blocks,
    find_design_sparsity,
)
from jaxsmooth.core.model.penalties import DiagonalPenalty
from jaxsmooth.core.model.spec import BandSpec, ColumnSpec, ModelSpec
from jaxsmooth.core.model.working_model import Reparameterization, WorkingModel
from jaxsmooth.data.encoder import Encoder
from jaxsmooth.data.model_frame import ModelFrame
from jaxsmooth.fitting.columns.basis_selection import check_column_count
from jaxsmooth.fitting.columns.design_spec import (
    DesignSpec,
    build_selection_matrix,
    get_model_columns,
)
from jaxsmooth.fitting.columns.random_effects import RandomEffects
from jaxsmooth.fitting.columns.series import TimeSeries, splits_series
from jaxsmooth.fitting.columns.shape_constraints import build_constraint_matrix
from jaxsmooth.fitting.response import Response
from jaxsmooth.runtime.padding import get_padded_size, pad_rows

# A design up to this size becomes a dense matrix, so one small program serves any formula.
MAX_DENSE_ENTRIES = 2**17
# A sparse design compiles one product per pair of terms, so many terms get a higher limit.
MAX_SPARSE_TERMS = 4
MAX_MANY_TERM_ENTRIES = 2**23
GROUP_CLASS_BUCKETS = (1, 16, 64, 256)
MAX_GROUP_ENTRIES = 10**8
MAX_SERIES_ENTRIES = 2 * 10**8  # of the columns that AR(1) errors make dense
MIN_ELIMINATED_COLUMNS = 16


@dataclass(frozen=True, eq=False)
class ModelBuilder:
    """A formula's columns, on one data set."""

    encoder: Encoder
    table: ModelFrame
    spec: DesignSpec
    # Of the formula for log σ, on the same rows.
    dispersion: "ModelBuilder | None" = field(default=None, kw_only=True)

    @cached_property
    def random(self) -> RandomEffects:
        return RandomEffects.from_data(
            self.encoder, self.table, self.spec.size, len(self.spec.log_lam_range)
        )

    @cached_property
    def series(self) -> TimeSeries | None:
        return TimeSeries.from_data(self.encoder, self.table)

    @property
    def has_dependent_rows(self) -> bool:
        return bool(self.random.terms) or self.series is not None

    @cached_property
    def _splits_series(self) -> bool:
        """Whether AR(1) errors make the ordinary random terms' columns dense."""
        return self.series is not None and any(
            term.covariance is not None or splits_series(self.table, data.codes)
            for term, data in zip(self.random.terms, self.table.randoms, strict=True)
        )

    @property
    def size(self) -> int:
        """The number of ordinary working columns."""
        return self.random.ordinary[-1].stop if self.random.ordinary else self.spec.size

    @property
    def lam_names(self) -> list[str]:
        return self.spec.lam_names + [
            name for term in self.random.scalars for name in term.lam_names
        ]

    @cached_property
    def column_spec(self) -> ColumnSpec:
        terms = tuple(term.build_spec() for term in self.random.terms)
        group_count = self.random.group_count if terms else 0
        return replace(self.spec.column_spec, random_terms=terms, group_count=group_count)

    def build_design(self, frame: ModelFrame) -> DesignMatrix:
        """The working columns at the rows of `frame`, without random effects if it has none."""
        design = build_design(self.column_spec, get_model_columns(frame))
        return replace(design, sparsity=self.sparsity) if frame is self.table else design

    @cached_property
    def sparsity(self) -> Sparsity | None:
        if not (self.random.ordinary and self.random.blocked) or self._splits_series:
            return None
        columns = get_model_columns(self.table)
        sizes = build_design(self.column_spec, columns).sizes
        return find_design_sparsity(self.column_spec, columns, sizes)

    def build_spec(self) -> ModelSpec:
        """The spec for a single fit. It has no `from_coef`, `band` or `schur_partitions`."""
        spec, random, size = self.spec, self.random, self.size
        self._check_size()
        columns, is_large = self.column_spec, self.table.n > UNCHUNKED_ROWS and not self._is_dense
        if is_large and self.encoder.formula.fixed == ((),):
            columns = replace(columns, has_compact_intercept=True)

        def pad_columns(matrix: np.ndarray) -> np.ndarray:
            return np.hstack([matrix, np.zeros((len(matrix), size - spec.size))])

        random_diagonals, identity_mask = random.build_penalty_diagonals(size)
        to_theta = random.to_theta()
        has_known_weights = self.series is None and self.dispersion is None
        return ModelSpec(
            columns,
            DiagonalPenalty(
                np.vstack([pad_columns(spec.diagonals), random_diagonals]), identity_mask
            ),
            np.vstack([spec.log_lam_range, random.compute_log_lam_range()]),
            pad_columns(build_selection_matrix(spec.unpenalized).T).T,
            pad_columns(spec.fixed_effect_functionals.T).T,
            Reparameterization(
                pad_columns(spec.to_coef),
                None,
                to_theta,
                np.linalg.inv(to_theta),
                spec.log_volume,
                all(bases[0].reports_ml_scale for bases in spec.margins),
            ),
            series=None if self.series is None else self.series.spec,
            # Decorrelated or reweighted columns of a known covariance are not orthogonal.
            random=random.factors
            if has_known_weights
            else replace(random.factors, diagonal_term=None),
            splits_series=self._splits_series,
            constraints=build_constraint_matrix(self.encoder.formula.smooths, spec),
        )

    def build_complete_spec(self) -> ModelSpec:
        """`build_spec`, with `from_coef` and the structure that accelerates a batch of fits."""
        spec = self.build_spec()
        from_coef = np.pad(self.spec.compute_from_coef(), [(0, self.size - self.spec.size), (0, 0)])
        return replace(
            spec,
            reparameterization=spec.reparameterization._replace(from_coef=from_coef),
            band=self._build_band_spec(),
            schur_partitions=self._build_schur_partitions(),
        )

    def build_model(self) -> WorkingModel:
        """The model of `build_spec` on this data set, for reports that are not differentiated."""
        model = self._build_host_model(self.build_spec())
        return replace(model, has_fixed_design=model.random.diagonal_term is not None)

    def build_complete_model(self) -> WorkingModel:
        """The model of `build_complete_spec` on this data set."""
        return self._build_host_model(self.build_complete_spec())

    def build_response(self) -> Response:
        frame, size = self.table, get_padded_size(self.table.n)
        weights = None if frame.weights is None else pad_rows(frame.weights, size, 1)
        return Response(pad_rows(frame.y, size, frame.y[0]), frame.n, weights)

    def build_observations(self) -> Observations:
        """The response, padded."""
        return self.build_response().to_observations()

    def compute_group_class_codes(self) -> IndicatorBlock | None:
        """Classes of the largest factor's groups with equal cross-products; None if too many."""
        groups = build_random_blocks(self.column_spec, get_model_columns(self.table).randoms)[1]
        if not isinstance(groups, ProductBlock) or not self.random.blocked:
            return None
        assert isinstance(groups.outer, IndicatorBlock) and isinstance(groups.inner, DenseBlock)
        codes, columns, group_count = groups.outer.codes, groups.inner.values.T, groups.cell_count
        weighted, response = columns, self.build_response()
        for multiplier in (response.weights, response.counts):
            if multiplier is not None:
                weighted = weighted * multiplier[: self.table.n]
        # Each sum of squares, and each cosine between two columns, is compared to 12 digits.
        squares, keys = [], []
        for i, column in enumerate(columns):
            sums = [np.bincount(codes, column * other, group_count) for other in weighted[: i + 1]]
            squares.append(sums[i])
            fraction, exponent = np.frexp(sums[i])
            keys.append(np.ldexp(fraction.round(12), exponent))
            keys += [
                (sums[j] / np.sqrt(squares[i] * squares[j] + 1e-300)).round(12) for j in range(i)
            ]
        class_codes, classes = pd.factorize(keys[0])
        for key in keys[1:]:
            class_codes, classes = pd.factorize(class_codes * group_count + pd.factorize(key)[0])
        capacity = next((size for size in GROUP_CLASS_BUCKETS if size >= len(classes)), group_count)
        return IndicatorBlock(class_codes, capacity) if 2 * capacity <= group_count else None

    @property
    def _is_dense(self) -> bool:
        term_count = len(self.spec.margins) + len(self.random.ordinary)
        limit = MAX_DENSE_ENTRIES if term_count <= MAX_SPARSE_TERMS else MAX_MANY_TERM_ENTRIES
        return (
            get_padded_size(self.table.n) * self.size <= limit
            and self.sparsity is None
            and not self.random.factors.large_terms
        )

    def _build_host_model(self, spec: ModelSpec) -> WorkingModel:
        model = build_model(spec, get_model_columns(self.table), sparsity=self.sparsity)
        design, band = model.design, model.band
        if self._is_dense:
            design = _densify_design(design)
        if band is not None:
            band = replace(band, design=_densify_design(band.design))
        dispersion = None if self.dispersion is None else self.dispersion.build_model()
        return replace(model, design=design, band=band, dispersion=dispersion)

    def _check_size(self) -> None:
        if self.size == 0:
            raise ValueError("The formula needs an intercept or another term that is not random")
        series_entries = self.table.n * (self.size if self._splits_series else self.spec.size)
        if self.series is not None and series_entries > MAX_SERIES_ENTRIES:
            raise ValueError(
                f"AR(1) errors make this model's columns dense, with {series_entries:,} entries. "
                f"The limit is {MAX_SERIES_ENTRIES:,}."
            )
        if not (blocked := self.random.blocked):
            check_column_count("This model", self.size)
            return
        dense_count = leading_count = self.size
        parent_entries = 0
        if (sparsity := self.sparsity) is not None:
            design, parents = self.build_design(self.table), sparsity.all_parent_blocks
            dense_count -= sum(design.sizes[i] for i in parents)
            leading_count = dense_count - sum(design.sizes[i] for i in sparsity.table_blocks)
            parent_entries = (self.size - dense_count) * dense_count
        check_column_count("This model", dense_count)
        entries = self.random.group_count * blocked[-1].stop * leading_count + parent_entries
        if entries > MAX_GROUP_ENTRIES:
            raise ValueError(
                f"The groups of {blocked[0].group!r} have {entries:,} cross-products with the "
                f"model's {dense_count:,} other columns, and the limit is {MAX_GROUP_ENTRIES:,}."
            )

    def _build_schur_partitions(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Each penalty's eliminated and retained columns, if most lie outside its support."""
        support = self.spec.diagonals != 0
        eliminated_count = self.size - support.sum(axis=1).max(initial=0)
        min_count = max(self.size / 2, MIN_ELIMINATED_COLUMNS)
        if self.random.terms or len(support) < 2 or eliminated_count < min_count:
            return None
        order = np.argsort(support, axis=1, kind="stable")
        return order[:, :eliminated_count], order[:, eliminated_count:]

    def _build_band_spec(self) -> BandSpec | None:
        """The interior functions of a single smooth, which span it with the unpenalized columns."""
        spec, frame, formula = self.spec, self.table, self.encoder.formula
        if len(spec.log_lam_range) != 1 or formula.randoms or formula.smooths[0].by is not None:
            return None
        if self.series is not None or len(spec.margins) != 1:
            return None
        if formula.smooths[0].is_tensor or formula.smooths[0].penalizes_null_space:
            return None
        basis = spec.margins[0][0]
        if basis.band_width is None or not self.encoder.has_intercept or frame.n > UNCHUNKED_ROWS:
            return None
        interior, penalized = basis.interior, ~spec.unpenalized
        root, rank = basis.penalty_roots[0][:, interior], penalized.sum()
        # The penalty determines the penalized coordinates; the remainder is unpenalized.
        from_free = np.linalg.inv(np.hstack([spec.bases[0][:, :rank], basis.null_space]))
        to_working = build_selection_matrix(penalized) @ from_free[:rank, interior]
        design = spec.build_design(frame)
        remainder = basis.evaluate(frame.smooths[0].x[0])[:, interior] - design.multiply(to_working)
        null_columns = design.multiply(build_selection_matrix(spec.unpenalized))
        to_working[spec.unpenalized] = np.linalg.lstsq(null_columns, remainder)[0]
        local_basis = basis.local_coefficients.reshape(-1, basis.size)[:, interior]
        return BandSpec(local_basis, root.T @ root, to_working, basis.band_width)


def pad_model(model: WorkingModel) -> WorkingModel:
    """The model on `get_padded_size(n)` rows. The new rows copy the first, and need count 0."""
    size = get_padded_size(model.design.n)
    return model.map_rows(lambda values: pad_rows(values, size, values[0]), size)


def _densify_design(design: DesignMatrix) -> DesignMatrix:
    return DesignMatrix.from_matrix(design.to_matrix(), design.groups)

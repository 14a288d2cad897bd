"""A formula's model and its fit as pytrees, with inference in pure JAX."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import register_dataclass

from jaxsmooth.analysis.small_sample import evaluate_variance_points
from jaxsmooth.analysis.term_layout import build_hypotheses, build_term_layout
from jaxsmooth.core.design.design_matrix import DesignMatrix
from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.estimation.driver import build_gaussian_equivalent, compute_precision_correction
from jaxsmooth.core.estimation.solve import solve_rows
from jaxsmooth.core.estimation.solver import SearchInputs, WorkingSolution
from jaxsmooth.core.families.base import LossKind
from jaxsmooth.core.inference.covariance import compute_posterior
from jaxsmooth.core.inference.fit_inference import (
    CoefficientTests,
    FitInference,
    TermTests,
    compute_residual_df,
    compute_target_moments,
)
from jaxsmooth.core.inference.inverses import DenseInverse, Inverse, SpectralInverse
from jaxsmooth.core.inference.layout import TermLayout
from jaxsmooth.core.inference.rows import RowTargets
from jaxsmooth.core.inference.sensitivity import ConditionalFit, Sensitivity
from jaxsmooth.core.inference.variance_coordinates import VarianceCoordinates
from jaxsmooth.core.model.spec import ModelColumns
from jaxsmooth.core.model.working_model import WorkingModel
from jaxsmooth.core.numerics.distributions import compute_t_quantile
from jaxsmooth.core.numerics.pytrees import AnyArray, static
from jaxsmooth.core.numerics.status import Status
from jaxsmooth.fitting.compiled_functions import Estimator, compute_column_means
from jaxsmooth.fitting.components import compute_factor_entries
from jaxsmooth.fitting.model_builder import ModelBuilder, pad_model
from jaxsmooth.fitting.settings import FitSettings
from jaxsmooth.fitting.shape_buckets import ModelShape, resize
from jaxsmooth.runtime.padding import pad_rows

# Standard errors, intervals and tests share one trace of each of these.
_linearize = jax.jit(build_gaussian_equivalent)
_compute_correction = jax.jit(compute_precision_correction, static_argnums=4)
_compute_posterior = jax.jit(compute_posterior)
_evaluate_variance_points = jax.jit(evaluate_variance_points)


class Interval(NamedTuple):
    """Arrays with an entry for each row or coefficient. A field's name also works as an index."""

    estimate: Array
    se: Array
    lower: Array
    upper: Array

    def __getitem__(self, key: Any) -> Any:
        return self._asdict()[key] if isinstance(key, str) else tuple.__getitem__(self, key)


@register_dataclass
@dataclass(frozen=True, eq=False)
class ArrayModel:
    """Everything that a fit and its tests need. It has no labels, so equal shapes share programs.

    Attributes:
        estimator: The family and the criterion.
        model: The design and the penalties.
        rows: The response, weights and counts.
        inputs: Any fixed λ, and the classes of equal groups.
        layout: The smooth and random terms.
        hypotheses: Each parametric term's hypothesis matrix.
        group_codes: Each random term's level in each row.
        is_orthogonal: Whether the model is an intercept and one smooth, orthogonal on `rows`.
    """

    estimator: Estimator
    model: WorkingModel
    rows: Observations
    inputs: SearchInputs
    layout: TermLayout
    hypotheses: tuple[AnyArray, ...]
    group_codes: tuple[AnyArray, ...]
    is_orthogonal: bool = static()

    @classmethod
    def from_builder(
        cls,
        builder: ModelBuilder,
        settings: FitSettings,
        is_padded: bool = True,
        has_shortcuts: bool = True,
    ) -> "ArrayModel":
        """The model on the builder's rows, by default padded as `builder.build_observations` is.

        `has_shortcuts=False` omits the structure that `resize` drops.
        """
        model = builder.build_complete_model() if has_shortcuts else builder.build_model()
        rows = builder.build_observations()
        if is_padded:
            model = pad_model(model)
        else:
            rows = jax.tree.map(lambda values: values[: builder.table.n], rows)
        if settings.family.loss_kind is LossKind.QUADRATIC and model.random.diagonal_term:
            model = replace(model, has_fixed_design=True)
        layout = build_term_layout(builder, settings)
        return cls(
            settings.estimator,
            model,
            rows,
            settings.build_search_inputs(builder),
            layout,
            build_hypotheses(builder),
            tuple(pad_rows(data.codes, len(rows.y)) for data in builder.table.randoms),
            has_shortcuts
            and settings.family.loss_kind is LossKind.QUADRATIC
            and layout.uses_variance_test == (False,)
            and _has_orthogonal_smooth(builder, model),
        )

    def resize(self, shape: ModelShape) -> "ArrayModel":
        """Pad the NumPy arrays to `shape`, and so `coef` too, and drop the shortcuts."""
        model = replace(self.model, band=None, schur_partitions=None)
        reparameterization = model.reparameterization._replace(from_coef=None)
        model, rows = resize(
            (replace(model, reparameterization=reparameterization), self.rows), shape
        )
        return replace(
            self._drop_structure(),
            model=model,
            rows=rows,
            layout=self.layout.pad(shape.columns),
            group_codes=tuple(pad_rows(codes, shape.rows) for codes in self.group_codes),
        )

    def with_model(self, model: WorkingModel, columns: ModelColumns) -> "ArrayModel":
        """With `model`, which was built on other `columns`. A new row count resets the rows."""
        n, rows = model.design.n, self.rows
        return replace(
            self._drop_structure(),
            model=model,
            rows=rows if n == len(rows.y) else Observations(*[jnp.ones(n)] * 3),
            group_codes=tuple(data.codes for data in columns.randoms),
        )

    def with_rows(
        self, y: AnyArray = None, weights: AnyArray = None, counts: AnyArray = None
    ) -> "ArrayModel":
        """With the arrays (n,) that are not None. A row of weight 0 is absent."""
        pairs = zip(self.rows, (y, weights, counts), strict=False)
        arrays = (old if new is None else new for old, new in pairs)
        rows = Observations.from_arguments(len(self.rows.y), *arrays)
        is_reweighted = weights is not None or counts is not None
        return replace(self._drop_structure() if is_reweighted else self, rows=rows)

    def solve(
        self, y: AnyArray = None, weights: AnyArray = None, counts: AnyArray = None
    ) -> "ArrayFit":
        """Fit the model `with_rows`."""
        problem, estimator = self.with_rows(y, weights, counts), self.estimator
        result = solve_rows(
            estimator.family, problem.model, problem.rows, problem.inputs, estimator.options
        )
        fields = result._asdict()
        return ArrayFit(solution=fields.pop("working").solution, problem=problem, **fields)

    def _drop_structure(self) -> "ArrayModel":
        """Without the shortcuts that hold only for the original predictors and weights."""
        inputs = self.inputs._replace(group_class_codes=None)
        model = replace(self.model, has_fixed_design=False)
        return replace(self, model=model, inputs=inputs, is_orthogonal=False)


@dataclass(frozen=True, eq=False)
class FitArrays:
    """The fields of a `core.Solution`, with the fit in the working basis."""

    coef: Array
    fitted: Array
    log_lam: Array
    theta: Array
    edf: Array
    sigma: Array
    dispersion: Array
    loglik: Array
    status: Array
    solution: WorkingSolution


@register_dataclass
@dataclass(frozen=True, eq=False)
class ArrayFit(FitArrays):
    """A fit to `problem`. Every result is NaN if the input was invalid or rank-deficient."""

    problem: ArrayModel

    @property
    def se(self) -> Array:
        """The standard errors of `coef`."""
        return self._mask(self._build_inference(False).compute_standard_errors(self._to_coef))

    def test_coefficients(self) -> CoefficientTests:
        """The tests of `summary()`, for each entry of `coef`."""
        return self._mask(self._build_inference().test_coefficients(self._to_coef))

    def test_terms(self) -> TermTests:
        """The tests of the terms of `get_term_labels`."""
        inference = self._build_inference()
        tests = inference.test_hypotheses(self.problem.hypotheses), inference.test_smooths()
        return self._mask(jax.tree.map(jnp.append, *tests))

    def compute_smooth_edf(self) -> Array:
        return self._mask(self._build_inference(False).compute_smooth_edf())

    def compute_coefficient_interval(self, level: AnyArray) -> Interval:
        moments = partial(compute_target_moments, self._to_coef)
        return self._build_interval(self.coef, self.se, moments, level, False)

    def predict(self, design: DesignMatrix, offset: AnyArray, is_response_scale: bool) -> Array:
        eta = RowTargets(design).compute_means(self.solution.coefs) + offset
        link = self.problem.estimator.family.link_function
        return self._mask(link.inverse(eta) if is_response_scale else eta)

    def compute_interval(
        self, targets: RowTargets, offset: AnyArray, level: AnyArray, is_response_scale: bool
    ) -> Interval:
        """The intervals of the linear predictor at `targets`, or of the mean."""
        solution, model = self.solution, self.problem.model
        params, _, is_infinite, _ = solution.selected
        entries = compute_factor_entries(params, is_infinite, model.reparameterization.to_theta)
        inverse = self._build_inference(False).inverse.to_posterior().inverse
        fit = ConditionalFit(solution.coefs, inverse, solution.scale, entries)
        means, variances = targets.compute_moments(fit)
        se = jnp.sqrt(variances + 1e-300) + 0 * offset
        interval = self._build_interval(
            means + offset, se, targets.compute_moments, level, targets.design.groups is not None
        )
        if not is_response_scale:
            return interval
        inverse_link = self.problem.estimator.family.link_function.inverse
        mean, se = jax.jvp(inverse_link, (interval.estimate,), (interval.se,))
        ends = inverse_link(interval.lower), inverse_link(interval.upper)
        return Interval(mean, jnp.abs(se), jnp.minimum(*ends), jnp.maximum(*ends))

    @property
    def _to_coef(self) -> Array:
        return self.problem.model.reparameterization.to_coef[:, : self.problem.layout.size]

    def _mask(self, results: Any) -> Any:
        has_failed = self.status >= Status.RANK_DEFICIENT
        return jax.tree.map(lambda values: jnp.where(has_failed, jnp.nan, values), results)

    def _build_interval(
        self, center: Array, se: Array, moments: Any, level: AnyArray, has_group_effects: bool
    ) -> Interval:
        df, factor = self._build_inference().compute_correction(moments, has_group_effects)
        half_width = factor * compute_t_quantile(df, level) * se
        return self._mask(Interval(center, se, center - half_width, center + half_width))

    def _build_inference(self, needs_sensitivity: bool = True) -> FitInference:
        problem, solution = jax.tree.map(jnp.asarray, (self.problem, self.solution))
        family, model, layout = problem.estimator.family, problem.model, problem.layout
        rows = problem.rows.sanitize(family.check_response(problem.rows.y))[0]
        linearized = _linearize(family, model, rows, solution)
        sensitivity, log_lam = None, solution.selected.params[: len(layout.diagonals)]
        if needs_sensitivity and (layout.structures or solution.residual is not None):
            layout = replace(layout, level_counts=_count_levels(problem, rows))
            total_weight = jnp.sum(linearized.total_weights)
            coordinates = VarianceCoordinates.from_solution(
                family, model, solution, layout, total_weight
            )
            estimator = replace(problem.estimator, family=family.with_shape(solution.shape))
            arguments = estimator, model, rows, linearized, solution.coefs, coordinates
            evaluate = partial(_evaluate_variance_points, *arguments)
            sensitivity = Sensitivity.from_evaluator(evaluate, coordinates, layout)
        inverse: Inverse
        if problem.is_orthogonal:
            inverse = SpectralInverse.from_model(model, rows.total_weights, log_lam)
        else:
            options = problem.estimator.options
            correction = _compute_correction(family, model, rows, solution, options)
            inverse = DenseInverse(
                _compute_posterior(model, linearized, solution, correction),
                jnp.exp(log_lam) @ layout.diagonals,
                0.0 if sensitivity is None else sensitivity.random_shrinkage,
            )
        residual_df = compute_residual_df(family.has_scale, jnp.sum(rows.counts), solution.edf)
        return FitInference(layout, solution, inverse, residual_df, sensitivity)


def _has_orthogonal_smooth(builder: ModelBuilder, model: WorkingModel) -> bool:
    """Whether the model is an intercept and one smooth, centered on equally weighted rows."""
    formula, frame = builder.encoder.formula, builder.table
    if formula.fixed != ((),) or formula.randoms or model.penalty_count != 1 or model.series:
        return False
    if builder.dispersion is not None:
        return False
    if len(formula.smooths) != 1 or formula.smooths[0].by is not None or frame.weights is not None:
        return False
    # A refit keeps the centering of the original data.
    means = compute_column_means(builder.spec.build_block(frame, 0), frame.n)
    return bool(abs(means @ builder.spec.local_bases[0]).max() < 1e-12)


def _count_levels(problem: ArrayModel, rows: Observations) -> Array:
    """The number of levels of each random term that have rows."""
    groups = problem.model.design.groups
    capacity = max(len(problem.model.unpenalized), 0 if groups is None else groups.cell_count)
    totals = [jax.ops.segment_sum(rows.counts, codes, capacity) for codes in problem.group_codes]
    return jnp.array([jnp.count_nonzero(total > 0) for total in totals], float)

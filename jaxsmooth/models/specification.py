"""`specify` and `Specification`: a formula as pure JAX functions of its columns."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from jax.tree_util import register_dataclass
from jax.typing import ArrayLike

from jaxsmooth.analysis.array_model import ArrayFit, ArrayModel, FitArrays, Interval
from jaxsmooth.analysis.prediction import PredictionTarget
from jaxsmooth.analysis.term_layout import get_term_labels
from jaxsmooth.batch.intervals import check_level
from jaxsmooth.core.design.design_matrix import DesignMatrix
from jaxsmooth.core.estimation.log_sigma import DispersionSolution
from jaxsmooth.core.inference.rows import RowTargets
from jaxsmooth.core.model.builder import build_design, build_model, build_unexplained_effects
from jaxsmooth.core.model.matrix_model import Model
from jaxsmooth.core.model.spec import ModelSpec
from jaxsmooth.core.numerics.namespaces import get_namespace
from jaxsmooth.core.numerics.pytrees import AnyArray, static
from jaxsmooth.core.numerics.validation import (
    as_float,
    as_row_vector,
    check_choice,
    require_x64,
    use_standard_promotion,
)
from jaxsmooth.data.array_columns import ArrayColumns, Arrays, Predictors
from jaxsmooth.data.columns import Data
from jaxsmooth.data.encoder import complete_response
from jaxsmooth.fitting.data_checks import check_data
from jaxsmooth.fitting.dispersion import JointArrayEncoder
from jaxsmooth.fitting.estimate import Estimate
from jaxsmooth.fitting.model_builder import ModelBuilder
from jaxsmooth.fitting.preparation import prepare_model
from jaxsmooth.fitting.settings import FitSettings
from jaxsmooth.models.immutable import Immutable, copy_result
from jaxsmooth.resampling.true_parameters import TrueParameters, draw_response


def specify(formula: str, data: Data, *args: Any, **options: Any) -> Specification:
    """Fix a formula's knots, levels and constraints on `data`, without fitting it.

    Args:
        formula: As in `js.fit`. A formula that starts with `~` gets the response "y".
        data: As in `js.fit`, with n rows. It needs no response.
        *args: The `method`, `family`, `link` and `lam` of `js.fit`.
        **options: Any options of `js.fit`, such as `family` and `weights`.

    Returns:
        The model as functions that take `jit`, `vmap` and `grad`.

    Example:
        >>> spec = specify("y ~ x", {"x": [0.0, 1.0, 2.0, 3.0]})
        >>> spec.solve({"y": jnp.array([1.0, 3.0, 3.0, 5.0])}).coef.round(3).tolist()
        [1.2, 1.2]
    """
    formula, data = complete_response(formula, data, options.get("weights"))
    builder, settings = prepare_model(formula, data, *args, **options)
    check_data(builder, settings)
    return Specification(builder, settings)


class Specification(Immutable):
    """The result of `js.specify` or `fit.spec`, for c coefficients. Its methods are pure JAX.

    They take `columns`, a dict of arrays (n,) or scalars by column name, which may be traced. A
    column that is left out is the original data's. A factor takes integer codes into `levels`.

    Attributes:
        formula: The formula's text.
        response: The name under which `solve` takes the result of `simulate`, such as "log(y)".
    """

    def __init__(
        self, builder: ModelBuilder, settings: FitSettings, estimate: Estimate | None = None
    ) -> None:
        self._builder, self._estimate = builder, estimate
        self._settings = settings.for_model(builder)  # without what a fit chose from its response
        self._encoder = JointArrayEncoder.from_builder(builder)
        self.formula: str = builder.encoder.formula.text
        self.response: str = builder.encoder.response_name

    @property
    def levels(self) -> dict[str, pd.Index]:
        """The levels of each column that is a factor or a group. A code is an index into them."""
        return {name: copy_result(levels) for name, levels in self._encoder.levels.items()}

    @property
    def coef_names(self) -> list[str]:
        """The labels of `coef`, as in `fit.coef`."""
        return list(self._builder.spec.coef_names)

    @property
    def lam_names(self) -> list[str]:
        """The labels of `log_lam`, as in `fit.lam`."""
        return self._builder.lam_names

    @use_standard_promotion()
    def solve(
        self,
        columns: ArrayColumns | None = None,
        counts: ArrayLike | None = None,
        *,
        weights: ArrayLike | None = None,
    ) -> SpecificationFit:
        """Fit the model, selecting λ and the variances again, as `fit.refit` does.

        Args:
            columns: The response, and any predictors or weights that differ from the original.
            counts: (n,) frequencies. A row of count 0 is absent, and may hold NaN.
            weights: (n,) weights, which replace any in `columns` or the original data.

        Returns:
            The fit. Its derivatives include the change in the selected parameters.
        """
        arrays = self._read_columns(columns, weights, list(self._builder.table.columns.series))
        if counts is not None:
            counts = as_row_vector("counts", counts, self._encoder.count_rows(arrays))
        fit = _solve(self._build_problem(arrays, counts))
        return SpecificationFit(**fit, columns=arrays, counts=counts, spec=self)

    @use_standard_promotion()
    def simulate(
        self,
        key: Array,
        columns: ArrayColumns | None = None,
        coef: Any = None,
        sd: Any = None,
        sigma: ArrayLike | None = None,
        *,
        corr: Any = None,
        dispersion: ArrayLike | None = None,
        residual_correlation: ArrayLike | None = None,
        weights: ArrayLike | None = None,
    ) -> Array:
        """Draw a response with new random effects and errors.

        A parameter that is left out is the fit's for `fit.spec`. Otherwise coefficients and
        correlations are 0, and the others are 1.

        Args:
            key: A `jax.random` key.
            columns: Any predictors or weights that differ from the original.
            coef: (c,) coefficients, or a dict by `coef_names`.
            sd: The random effects' standard deviations: a number, one for each effect in the
                formula's order, or a dict of those by grouping factor or term.
            sigma: The errors' standard deviation at unit weight.
            corr: The correlation of each pair of a term's effects, in the forms of `sd`.
            dispersion: The dispersion of a family without additive errors.
            residual_correlation: ρ of AR(1) errors, as in `fit.residual_correlation`.
            weights: As in `solve`.

        Returns:
            (n,) values of `response`; proportions for a binomial. NaN where an input is invalid.
        """
        arrays = self._read_columns(columns, weights, self._get_predictor_names())
        values = {"coef": coef, "sd": sd, "corr": corr, "sigma": sigma, "dispersion": dispersion}
        values["residual_correlation"] = residual_correlation
        truth = self._default_parameters.update(self._builder, self._settings.family, **values)
        problem, is_valid = self._replace_predictors(arrays)
        problem = problem.with_rows(weights=self._encoder.encode_weights(arrays))
        return jnp.where(is_valid, draw_response(problem, truth, key), jnp.nan)

    @use_standard_promotion()
    def design_matrix(self, columns: ArrayColumns | None = None) -> Array:
        """Evaluate the parametric and spline columns, which `coef` multiplies.

        Args:
            columns: Any predictors that differ from the original. Groups are not needed.

        Returns:
            (n, c) values, without the offset and the random effects. An invalid row is NaN.
        """
        arrays = self._read_columns(columns, None, self._get_predictor_names(random=False))
        design, (_, is_valid) = self._build_design(arrays, random=False)
        from_coef = self._model_spec.reparameterization.from_coef[: sum(design.sizes)]
        return jnp.where(is_valid[:, None], _multiply_design(design, from_coef), jnp.nan)

    @use_standard_promotion()
    def build_model(self, columns: ArrayColumns | None = None) -> Model:
        """Build the model for `core.solve` and the `core` criteria, as `fit.model` is.

        Args:
            columns: Any predictors that differ from the original.

        Returns:
            The design, penalties, random effects and offset. An invalid row has a NaN offset.
        """
        arrays = self._read_columns(columns, None, self._get_predictor_names())
        problem, is_valid = self._replace_predictors(arrays)
        model = problem.model
        if is_valid is not True:
            offset = 0 if model.offset is None else model.offset
            model = replace(model, offset=jnp.where(is_valid, offset, jnp.nan))
        return Model.from_working_model(model)

    def __repr__(self) -> str:
        settings, n = self._settings, self._builder.table.n
        return (
            f"<Specification: {self.formula}; {settings.family.name}, {settings.method}, {n} rows>"
        )

    @cached_property
    def _original_problem(self) -> ArrayModel:
        return ArrayModel.from_builder(self._builder, self._settings, is_padded=False)

    @cached_property
    def _model_spec(self) -> ModelSpec:
        return self._builder.build_complete_spec()

    @cached_property
    def _default_parameters(self) -> TrueParameters:
        if self._estimate is None:
            return TrueParameters.from_builder(self._builder, self._settings.family)
        return TrueParameters.from_estimate(self._estimate)

    def _get_predictor_names(self, random: bool = True) -> list[str]:
        formula = self._builder.encoder.formula
        noise_columns = [*formula.get_series_columns(), *self._builder.encoder.dispersion_columns]
        return formula.get_predictor_columns(random=random) + noise_columns * random

    def _read_columns(
        self, columns: ArrayColumns | None, weights: ArrayLike | None, used: list[str]
    ) -> Arrays:
        require_x64()
        arrays = self._encoder.read_arrays(columns, used)
        if weights is None:
            return arrays
        return arrays | self._encoder.read_arrays({self._encoder.weights_name: weights}, [])

    def _replace_predictors(self, arrays: Arrays) -> tuple[ArrayModel, AnyArray]:
        """The problem on the predictors of `arrays`, and which of its rows are valid."""
        has_original_rows = self._encoder.count_rows(arrays) == self._builder.table.n
        if has_original_rows and arrays.keys().isdisjoint(self._get_predictor_names()):
            return self._original_problem, True
        columns, is_valid = self._encoder.encode_predictors(arrays)
        for data in columns.randoms:
            is_valid = is_valid & (data.codes >= 0)
        model = build_model(
            self._model_spec, columns._replace(series=self._encoder.encode_series(arrays))
        )
        if self._builder.dispersion is not None:
            _, (inner, is_inner_valid) = self._build_dispersion_design(arrays)
            dispersion = build_model(self._builder.dispersion.build_spec(), inner)
            model, is_valid = replace(model, dispersion=dispersion), is_valid & is_inner_valid
        return self._original_problem.with_model(model, columns), is_valid

    def _build_dispersion_design(self, arrays: Arrays) -> tuple[DesignMatrix, Predictors]:
        """The columns of log σ, which are the mean's unless it has a formula."""
        builder = self._builder.dispersion or self._builder
        predictors = (self._encoder.dispersion or self._encoder).encode_predictors(arrays, False)
        return build_design(builder.column_spec, predictors.columns), predictors

    def _build_problem(self, arrays: Arrays, counts: Array | None) -> ArrayModel:
        problem, is_valid = self._replace_predictors(arrays)
        y = self._encoder.encode_response(arrays)
        y = y if is_valid is True else jnp.where(is_valid, y, jnp.nan)
        return problem.with_rows(y, self._encoder.encode_weights(arrays), counts)

    def _build_design(self, arrays: Arrays, random: bool) -> tuple[DesignMatrix, Predictors]:
        predictors = self._encoder.encode_predictors(arrays, random)
        return build_design(self._builder.column_spec, predictors.columns), predictors


@register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class SpecificationFit(FitArrays):
    """The result of `Specification.solve`: a pytree. After `vmap`, its methods keep the batch axes.

    Where `status` is `core.Status.INVALID_INPUT` or `RANK_DEFICIENT`, every number is NaN.

    Attributes:
        coef: (c,) coefficients, in the order of `spec.coef_names`.
        fitted: (n,) means, with the random effects and the offset.
        log_lam: (J,) logarithms of the smoothing parameters, in the order of `spec.lam_names`.
        theta: The correlated random terms' relative Cholesky factors, by columns, as in lme4.
        edf: The effective degrees of freedom.
        sigma: The error standard deviation or robust scale; 1 if the family has no scale.
        dispersion: The family's dispersion parameter.
        loglik: The log-likelihood, restricted unless the method is "ml".
        status: A `core.Status` code.
    """

    columns: Arrays
    counts: Array | None
    spec: Specification = static()

    @property
    def residual_correlation(self) -> Array | None:
        """ρ of AR(1) errors, as `fit.residual_correlation`."""
        series = self.spec._builder.series
        if series is None:
            return None
        return series.spec.to_correlation(self.solution.residual + 0 * self.edf)  # NaN on failure

    @property
    def se(self) -> Array:
        """(c,) standard errors of `coef`, as `fit.se`."""
        return self._map_batch(lambda fit: _compute_se(fit._to_array_fit()))

    def predict(
        self, columns: ArrayColumns | None = None, *, scale: str = "response", random: bool = True
    ) -> Array:
        """Predict the mean response, as `fit.predict` does.

        Args:
            columns: m rows of predictors. One that is left out is the fitted data's. The group
                code −1 denotes a new group.
            scale: "response", or "link" for the linear predictor.
            random: Whether to include the random effects.

        Returns:
            (m,) predictions; NaN where a predictor is invalid.
        """
        target = PredictionTarget(scale=scale, random=random)

        def predict_one(fit: SpecificationFit) -> Array:
            targets, offset = fit._build_targets(columns, random)
            return _predict(
                fit._to_array_fit(), targets.design, offset, target.is_on_response_scale
            )

        return self._map_batch(predict_one)

    def predict_sigma(self, columns: ArrayColumns | None = None) -> Array:
        """Predict the errors' standard deviation at unit weight, as `fit.predict_sigma` does.

        Args:
            columns: As in `predict`.

        Returns:
            (m,) values; NaN where a predictor is invalid.
        """
        return self._map_batch(lambda fit: fit.sigma * fit._compute_sigma_ratios(columns))

    def interval(
        self,
        columns: ArrayColumns | None = None,
        level: float = 0.95,
        *,
        kind: str = "confidence",
        scale: str = "response",
        random: bool = True,
        weights: ArrayLike = 1.0,
    ) -> Interval:
        """Compute the pointwise intervals of `fit.interval`, with their degrees of freedom.

        Args:
            columns: As in `predict`; `{}` for the fitted rows. Without it, the intervals are for
                the c coefficients.
            level: The coverage probability.
            kind: "confidence", or "prediction" for a new response with additive errors.
            scale: "response" or "link".
            random: Whether to include the random effects.
            weights: The weights of new responses, a number or (m,).

        Returns:
            The arrays `estimate`, `se`, `lower` and `upper`, each (m,) or (c,).
        """
        check_choice("kind", kind, ("confidence", "prediction"))
        if get_namespace(level) is np:
            check_level(level)
        family, target = self.spec._settings.family, PredictionTarget(scale=scale, random=random)
        if kind == "prediction" and not family.has_additive_errors:
            raise ValueError(
                f'kind="prediction" has no formula for the {family.name} family. Use fit.interval, '
                "which simulates it"
            )

        def compute_one(fit: SpecificationFit) -> Interval:
            if columns is None and kind == "confidence":
                return _compute_coefficient_interval(fit._to_array_fit(), level)
            targets, offset = fit._build_targets(columns, random)
            if kind == "prediction":
                noise_variance = fit.sigma**2 / (fit.solution.scale + 1e-300) / as_float(weights)
                if fit.solution.log_sigma is not None:
                    noise_variance *= fit._compute_sigma_ratios(columns) ** 2
                targets = replace(targets, noise_variance=noise_variance)
            arguments = targets, offset, level, target.is_on_response_scale
            return _compute_interval(fit._to_array_fit(), *arguments)

        return self._map_batch(compute_one)

    def test_terms(self) -> dict[str, Array]:
        """Test that each term is zero.

        Returns:
            The p-value of each parametric term's type 3 F test, and of each row of `fit.terms`.
        """
        p_values = self._map_batch(lambda fit: _test_terms(fit._to_array_fit()))
        labels = get_term_labels(self.spec._builder)
        return dict(zip(labels, jnp.unstack(p_values, axis=-1), strict=True))

    def __repr__(self) -> str:
        return f"<SpecificationFit: {self.spec.formula}; batch shape {np.shape(self.status)}>"

    @use_standard_promotion()
    def _map_batch(self, function: Callable[[SpecificationFit], Any]) -> Any:
        require_x64()
        for _ in np.shape(self.status):
            function = jax.vmap(function)
        return function(self)

    def _to_array_fit(self) -> ArrayFit:
        """The design is rebuilt, since `vmap` would copy a field for each result."""
        return ArrayFit(
            **_get_fit_arrays(self), problem=self.spec._build_problem(self.columns, self.counts)
        )

    def _compute_sigma_ratios(self, columns: ArrayColumns | None) -> Array:
        """Each row's σ over `sigma`; NaN where a row is invalid."""
        arrays, log_sigma = self._complete_columns(columns, False), self.solution.log_sigma
        design, (model_columns, is_valid) = self.spec._build_dispersion_design(arrays)
        ratios = (
            1
            if log_sigma is None
            else _compute_sigma_ratios(log_sigma, design, model_columns.offset)
        )
        return jnp.where(is_valid, ratios, jnp.nan)

    def _complete_columns(self, columns: ArrayColumns | None, random: bool) -> Arrays:
        """`columns`, with those of this fit that it omits and that have its row count."""
        spec, encoder = self.spec, self.spec._encoder
        arrays = spec._read_columns(columns, None, spec._get_predictor_names(random))
        n = encoder.count_rows(self.columns)
        has_fitted_rows = all(values.shape in ((), (n,)) for values in arrays.values())
        inherited = {
            name: values
            for name, values in self.columns.items()
            if has_fitted_rows or not values.ndim
        }
        return inherited | arrays

    def _build_targets(
        self, columns: ArrayColumns | None, random: bool
    ) -> tuple[RowTargets, Array]:
        """The rows of `columns`, and their offset, which is NaN where a row is invalid."""
        spec, arrays = self.spec, self._complete_columns(columns, random)
        design, (model_columns, is_valid) = spec._build_design(arrays, random)
        offset = 0 if model_columns.offset is None else model_columns.offset
        structures = spec._original_problem.layout.structures
        unexplained = build_unexplained_effects(spec._builder.column_spec, model_columns.randoms)
        return RowTargets(design, unexplained, structures), jnp.where(is_valid, offset, jnp.nan)


def _get_fit_arrays(fit: FitArrays) -> dict[str, Any]:
    return {field.name: getattr(fit, field.name) for field in fields(FitArrays)}


_solve = jax.jit(lambda problem: _get_fit_arrays(problem.solve()))
_compute_se = jax.jit(lambda fit: fit.se)
_test_terms = jax.jit(lambda fit: fit.test_terms().p_value)
_predict = jax.jit(ArrayFit.predict, static_argnums=3)
_compute_interval = jax.jit(ArrayFit.compute_interval, static_argnums=4)
_compute_coefficient_interval = jax.jit(ArrayFit.compute_coefficient_interval)
_multiply_design = jax.jit(DesignMatrix.multiply)
_compute_sigma_ratios = jax.jit(DispersionSolution.compute_sigma_ratios)

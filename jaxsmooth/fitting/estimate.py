"""A formula's fit in the working basis, and the arrays that every report is computed from."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from jaxsmooth.core.design.design_matrix import Coefficients, DesignMatrix
from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.estimation.log_sigma import reweight_rows
from jaxsmooth.core.estimation.search_space import SelectedParameters
from jaxsmooth.core.estimation.solver import WorkingSolution
from jaxsmooth.core.families.base import Family, LossKind
from jaxsmooth.core.inference.covariance import Posterior
from jaxsmooth.core.inference.fit_inference import compute_residual_df
from jaxsmooth.core.model.working_model import WorkingModel
from jaxsmooth.core.numerics.status import Status
from jaxsmooth.fitting.columns.design_spec import DesignSpec
from jaxsmooth.fitting.compiled_functions import (
    apply_elementwise,
    compute_fit_correction,
    compute_fit_posterior,
    compute_linear_predictor,
    compute_row_deviances,
    compute_row_variances,
    decorrelate_fit,
    linearize_fit,
    run_fit,
)
from jaxsmooth.fitting.components import VarianceComponents, compute_factor_entries
from jaxsmooth.fitting.data_checks import check_data, warn_if_scale_is_zero
from jaxsmooth.fitting.dispersion import dump_dispersion, load_dispersion
from jaxsmooth.fitting.model_builder import ModelBuilder, pad_model
from jaxsmooth.fitting.settings import FitSettings
from jaxsmooth.fitting.shape_buckets import ModelShape, choose_row_bucket, resize
from jaxsmooth.runtime.padding import pad_rows
from jaxsmooth.serialization import schema
from jaxsmooth.serialization.encoder_state import dump_encoder, load_encoder
from jaxsmooth.serialization.schema import State


@dataclass(frozen=True, eq=False)
class Estimate:
    builder: ModelBuilder
    settings: FitSettings
    solution: WorkingSolution  # of NumPy arrays

    @classmethod
    def from_data(cls, builder: ModelBuilder, settings: FitSettings) -> "Estimate":
        check_data(builder, settings)
        return cls._solve(builder, settings)

    @classmethod
    def _solve(cls, builder: ModelBuilder, settings: FitSettings) -> "Estimate":
        settings = settings.for_model(builder)
        model, inputs = pad_model(builder.build_model()), settings.build_search_inputs(builder)
        solution, eta = run_fit(settings.estimator, model, builder.build_response(), inputs)
        if (fallback := settings.get_fallback(solution)) is not None:
            return cls._solve(builder, fallback)
        if solution.status == Status.RANK_DEFICIENT:
            raise ValueError(
                "The unpenalized columns are collinear in these data, so their coefficients cannot "
                "be estimated. A factor level may have no rows, or a few weights may dominate."
            )
        if not np.isfinite(solution.coefs.dense.sum() + solution.edf):
            raise ValueError(
                f"No fit with a finite likelihood was found for the {settings.family.name} family. "
                "Its link may give impossible means on these data; try the default link."
            )
        estimate = cls(builder, settings.for_solution(solution), solution)
        if settings.family.has_scale and settings.lam is None and builder.random.terms:
            frame = builder.table
            if not settings.family.has_additive_errors:  # the working weights can have y's unit
                frame = replace(frame, weights=estimate.innovation_weights)
            builder.random.check_variance_ratio(frame, solution.selected.params)
        warn_if_scale_is_zero(estimate.sigma, builder.table.y)
        vars(estimate)["eta"] = eta[: builder.table.n]
        return estimate

    def refit_by_likelihood(self, method: str, keep_fixed_lam: bool = False) -> "Estimate":
        """The same model with every λ and variance selected by `method`, which may be this fit."""
        settings, lam = self.settings, self.settings.lam if keep_fixed_lam else None
        if settings.lam is lam and settings.method == method:
            return self
        return self._solve(self.builder, settings.with_method(method, lam))

    @property
    def family(self) -> Family:
        return self.settings.family

    @cached_property
    def model(self) -> WorkingModel:
        """On padded rows."""
        return pad_model(self.builder.build_model())

    @property
    def parameters(self) -> np.ndarray:
        """The working coefficients of the parametric and spline columns."""
        return np.asarray(self.solution.coefs.dense[: self.builder.spec.size])

    @property
    def lam(self) -> np.ndarray:
        count, fixed = len(self.builder.lam_names), self.settings.lam
        selected = self.solution.selected.params[:count]
        return np.exp(selected) if fixed is None else np.resize(fixed, count)

    @property
    def sigma(self) -> float:
        return float(self.family.get_sigma(self.solution.scale, self.solution.dispersion))

    @property
    def dispersion(self) -> float:
        return float(self.family.get_dispersion(self.solution.scale, self.solution.dispersion))

    @property
    def residual_df(self) -> float:
        """The degrees of freedom of the scale; infinite where the family fixes it."""
        has_scale, row_count = self.family.has_scale, self.builder.table.n
        return float(compute_residual_df(has_scale, row_count, self.solution.edf))

    @cached_property
    def eta(self) -> np.ndarray:
        """The linear predictor, with the offset."""
        frame = self.builder.table
        eta = compute_linear_predictor(self.builder.build_design(frame), self.solution.coefs)
        return eta if frame.offset is None else eta + frame.offset

    @cached_property
    def mean(self) -> np.ndarray:
        return self.inverse_link(self.eta)

    def inverse_link(self, eta: np.ndarray) -> np.ndarray:
        if self.family.has_additive_errors:
            return eta
        return apply_elementwise(self.family.link_function.inverse, eta)

    @property
    def has_varying_sigma(self) -> bool:
        return self.solution.log_sigma is not None and bool(self.solution.log_sigma.is_active)

    @cached_property
    def relative_precisions(self) -> np.ndarray:
        """The factor by which the model for log σ multiplies each row's weight, (n,)."""
        rows = self.builder.build_observations()
        weights = reweight_rows(self.model, rows, self.solution.log_sigma).weights
        return (weights / rows.weights)[: self.builder.table.n]

    @cached_property
    def deviances(self) -> np.ndarray:
        if self.builder.series is None:
            deviances = self.compute_deviances(self.eta)
            return deviances * self.relative_precisions if self.has_varying_sigma else deviances
        return self.innovation_weights * self.innovations**2

    @cached_property
    def independent_problem(self) -> tuple[DesignMatrix, Observations]:
        """The design on n rows, and `linearized`, transformed to have independent errors."""
        frame = self.builder.table
        if self.builder.series is None:
            return self.builder.build_design(frame), self.linearized
        model, rows = decorrelate_fit(self.model, self.linearized, self.solution.residual)
        return model.design.map_rows(lambda values: values[: frame.n], frame.n), rows

    @property
    def innovations(self) -> np.ndarray:
        """The residuals, less the part that an AR(1) series' previous residual predicts."""
        frame = self.builder.table
        if self.builder.series is None:
            return frame.y - self.mean
        design, rows = self.independent_problem
        return rows.y[: frame.n] - compute_linear_predictor(design, self.solution.coefs)

    @property
    def innovation_weights(self) -> np.ndarray:
        """The precisions of `innovations`, relative to the scale; (n,)."""
        rows = self.linearized if self.builder.series is None else self.independent_problem[1]
        return np.asarray(rows.weights)[: self.builder.table.n]

    def compute_deviances(self, eta: np.ndarray) -> np.ndarray:
        """At the linear predictor `eta`. For additive errors, the weighted squared residuals."""
        frame = self.builder.table
        if self.family.has_additive_errors:
            return (frame.y - eta) ** 2 * (1 if frame.weights is None else frame.weights)
        bucket = ModelShape(choose_row_bucket(frame.n), 0, 0, 0, 0)
        rows = resize(self.builder.build_observations(), bucket)
        padded_eta = pad_rows(eta, len(rows.y), eta[0])
        deviances = compute_row_deviances(self.family, rows, padded_eta, self.solution.dispersion)
        return np.asarray(deviances)[: frame.n]

    @cached_property
    def linearized(self) -> Observations:
        """The padded response and weights whose Gaussian fit this is."""
        rows = self.builder.build_observations()
        if self.family.loss_kind is LossKind.QUADRATIC:  # no need to compile the identity
            return reweight_rows(self.model, rows, self.solution.log_sigma)
        return linearize_fit(self.family, self.model, rows, self.solution)

    @cached_property
    def posterior(self) -> Posterior:
        correction = None
        is_robust = self.family.loss_kind is LossKind.ROBUST
        if self.settings.uses_marginal_likelihood or self.builder.dispersion or is_robust:
            estimator, rows = self.settings.estimator, self.builder.build_observations()
            correction = compute_fit_correction(estimator, self.model, rows, self.solution)
        return compute_fit_posterior(self.model, self.linearized, self.solution, correction)

    @cached_property
    def covariance(self) -> np.ndarray:
        """The covariance of `parameters`."""
        size, inverse = self.builder.spec.size, np.asarray(self.posterior.inverse.dense)
        return float(self.solution.scale) * inverse[:size, :size]

    @cached_property
    def penalty_diagonal(self) -> np.ndarray:
        """The smooths' total penalty on each of `parameters`."""
        diagonals = self.builder.spec.diagonals
        return np.exp(self.solution.selected.params[: len(diagonals)]) @ diagonals

    @cached_property
    def leverage(self) -> np.ndarray:
        variances = compute_row_variances(self.independent_problem[0], self.posterior.inverse)
        return self.innovation_weights * variances

    @cached_property
    def factor_entries(self) -> np.ndarray:
        """The entries of the random terms' relative factors, by parameter index."""
        params, _, is_infinite, _ = self.solution.selected
        return compute_factor_entries(params, is_infinite, self.builder.random.to_theta())

    @cached_property
    def components(self) -> VarianceComponents:
        return VarianceComponents.from_builder(self.builder, self.family.has_scale)

    @property
    def has_variance_components(self) -> bool:
        """Whether it has any but σ."""
        return len(self.solution.selected.params) > 0 or self.solution.residual is not None

    @property
    def component_values(self) -> np.ndarray:
        noise = np.sqrt(np.asarray(self.solution.scale))
        return self.components.compute_values(self.factor_entries, noise, self.solution.residual)

    def to_state(self) -> State:
        builder, solution = self.builder, self.solution
        coefs = schema.COEFFICIENTS.dump(solution.coefs)
        pilot = solution.pilot_coefs and schema.COEFFICIENTS.dump(solution.pilot_coefs)
        selected = schema.SELECTED_PARAMETERS.dump(solution.selected)
        return {
            "encoder": dump_encoder(builder.encoder),
            "frame": builder.table.frame,
            "layout": builder.spec.to_state(),
            "settings": self.settings.to_state(),
            "log_sigma": dump_dispersion(builder, self.family, solution.log_sigma),
            "answer": schema.WORKING_SOLUTION.dump(
                solution, pilot_coefs=pilot, coefs=coefs, chosen=selected
            ),
        }

    @classmethod
    def from_state(cls, state: State) -> "Estimate":
        saved_encoder, saved = load_encoder(state["encoder"]), state["answer"]
        encoder, frame = saved_encoder.encode_for_refit(state["frame"])
        # The coefficients follow the saved levels, which in format 1 can include unused ones.
        frame = frame.recode_groups(encoder.random_levels, saved_encoder.random_levels)
        encoder = replace(encoder, random_levels=saved_encoder.random_levels)
        coefs = Coefficients(**schema.COEFFICIENTS.load(saved["coefs"]))
        pilot = saved.get("pilot_coefs")
        pilot = pilot and Coefficients(**schema.COEFFICIENTS.load(pilot))
        selected = SelectedParameters(**schema.SELECTED_PARAMETERS.load(saved["chosen"]))
        builder = ModelBuilder(encoder, frame, DesignSpec.from_state(state["layout"]))
        settings = FitSettings.from_arguments(**schema.FIT_SETTINGS.load(state["settings"]))
        solution = WorkingSolution(
            **schema.WORKING_SOLUTION.load(saved, pilot_coefs=pilot, coefs=coefs, chosen=selected)
        )
        builder, settings, log_sigma = load_dispersion(state.get("log_sigma"), builder, settings)
        solution = solution._replace(log_sigma=log_sigma)
        return cls(builder, settings.for_model(builder).for_solution(solution), solution)

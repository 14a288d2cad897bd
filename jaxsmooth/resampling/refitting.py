"""Bootstrap refits of a `Fit`, and simulation from its model, in pure JAX."""

from dataclasses import dataclass, replace
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial, register_dataclass

from jaxsmooth.analysis import prediction
from jaxsmooth.analysis.sandwich import compute_covariance_root
from jaxsmooth.analysis.small_sample import compute_satterthwaite_df
from jaxsmooth.batch.random import generate_normal, replicate_key
from jaxsmooth.core.design.blocks import IndicatorBlock, ProductBlock
from jaxsmooth.core.design.design_matrix import Coefficients
from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.estimation.driver import build_gaussian_equivalent
from jaxsmooth.core.estimation.log_sigma import reweight_rows
from jaxsmooth.core.estimation.solver import SearchInputs, WarmStart, WorkingSolution
from jaxsmooth.core.estimation.working_problem import add_offset
from jaxsmooth.core.factorizations.memory import count_factorization_floats
from jaxsmooth.core.families.base import LossKind
from jaxsmooth.core.families.huber import ScaleModel, replace_scale_model
from jaxsmooth.core.inference.covariance import compute_posterior
from jaxsmooth.core.model.decorrelation import build_residual_structure
from jaxsmooth.core.model.working_model import WorkingModel
from jaxsmooth.core.numerics.pytrees import AnyArray, static
from jaxsmooth.fitting.compiled_functions import Estimator
from jaxsmooth.fitting.components import VarianceComponents, compute_factor_entries
from jaxsmooth.fitting.estimate import Estimate
from jaxsmooth.fitting.linearization import Linearization
from jaxsmooth.fitting.model_builder import pad_model
from jaxsmooth.fitting.protocols import Replication


@register_dataclass
@dataclass(frozen=True)
class _RefitOptions:
    estimator: Estimator
    components: VarianceComponents
    fixed_column_count: int = static()  # the leading columns that are not random effects
    counts_copy_groups: bool = static(default=True)  # otherwise they select rows within groups


def build_replication(estimate: Estimate) -> Replication:
    builder, settings, solution = estimate.builder, estimate.settings, estimate.solution
    spec, frame, estimator = builder.spec, builder.table, settings.estimator
    # Replicates keep the fit's choice between a constant and a smooth robust scale.
    scale_model = ScaleModel.SMOOTH if estimate.has_varying_sigma else ScaleModel.CONSTANT
    if solution.log_sigma is not None:
        estimator = replace(estimator, family=replace_scale_model(estimator.family, scale_model))
    model, rows = pad_model(builder.build_complete_model()), builder.build_observations()
    model = replace(model, design=model.design.cache_interval_indices())
    inputs = settings.build_search_inputs(builder)._replace(
        warm_start=WarmStart(solution.selected.params, solution.coefs)
    )
    groups = {
        term.group: data.codes
        for term, data in zip(builder.random.terms, frame.randoms, strict=True)
    }
    components = estimate.components
    options = _RefitOptions(estimator, components, spec.size)
    covariance, family = estimate.covariance, settings.family
    uses_cross_validation = (
        settings.method in ("gcv", "loocv")
        and settings.lam is None
        and len(solution.selected.params) > 0
    )
    if family.has_additive_errors:
        scheme = "wild"
    else:
        scheme = "parametric" if settings.method == "gcv" else "pairs"

    if builder.has_dependent_rows:
        scheme = "parametric"
    if scheme == "parametric" and not family.has_sampler:
        scheme = "cluster" if builder.has_dependent_rows else "pairs"

    def compute_residual_model() -> tuple[np.ndarray, np.ndarray]:
        if builder.has_dependent_rows:
            return prediction.predict(estimate, None, "response", random=False), np.zeros(frame.n)
        return estimate.eta, estimate.leverage

    size, varies = len(solution.coefs.dense), estimate.has_varying_sigma
    is_quadratic = family.loss_kind is LossKind.QUADRATIC and not varies
    floats_per_row = 2 if is_quadratic else 8
    floats_per_row += (
        4 * size * (settings.method == "loocv" or builder.series is not None or varies)
    )
    row_floats = len(rows.y) * floats_per_row
    return Replication(
        table=frame,
        refit=Partial(_refit_replicate, options, model, rows, inputs),
        refit_subset=Partial(
            _refit_replicate,
            replace(options, counts_copy_groups=False),
            model,
            rows,
            inputs._replace(group_class_codes=None),
        ),
        coef_map=spec.to_coef,
        coef_names=spec.coef_names,
        lam_names=builder.lam_names,
        component_names=components.names if estimate.has_variance_components else [],
        estimate=_build_record(options, model, inputs, solution),
        bias_covariance=covariance * estimate.penalty_diagonal @ covariance / solution.scale
        if spec.components
        else None,
        residual_model=compute_residual_model if family.has_additive_errors else None,
        linearization=cache(partial(_linearize_fit, estimate)),
        simulate=Partial(simulate_response, estimator, model, rows, solution),
        groups=groups,
        related_factors=tuple(builder.encoder.covariances),
        default_scheme=scheme,
        uses_cross_validation=uses_cross_validation,
        floats_per_replicate=row_floats + count_factorization_floats(model, is_quadratic),
        floats_per_subset=row_floats + count_factorization_floats(model, shares_weights=False),
        has_variable_step_count=len(solution.selected.params) > 1
        or builder.series is not None
        or varies
        or not family.has_additive_errors,
        is_robust=family.loss_kind is LossKind.ROBUST,
        counts_act_as_weights=family.counts_act_as_weights
        and settings.method != "loocv"
        and not varies,
        satterthwaite_df=partial(compute_satterthwaite_df, estimate)
        if builder.has_dependent_rows
        else None,
        series=frame.series and frame.series.codes,
        error_weights=estimate.innovation_weights if varies else None,
    )


def _linearize_fit(estimate: Estimate) -> Linearization:
    """The estimator of `estimate.parameters` at the fitted λ, variances and working weights."""
    frame, size = estimate.builder.table, estimate.builder.spec.size
    design, inverse = estimate.independent_problem[0], estimate.posterior.inverse
    weights = estimate.innovation_weights

    def get_rows(indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows = design.map_rows(lambda values: values[indices], len(indices))
        influence = rows.multiply_leading_columns(inverse, size)
        root_weights = np.sqrt(weights[indices, None])
        columns = rows.multiply(np.eye(sum(rows.sizes), size))
        return root_weights * columns, root_weights * influence

    return Linearization(frame.n, compute_covariance_root(inverse.dense[:size, :size]), get_rows)


def _build_record(
    options: _RefitOptions,
    model: WorkingModel,
    inputs: SearchInputs,
    solution: WorkingSolution,
) -> dict[str, AnyArray]:
    """Return the record that `Replication` describes, in `solution`'s array type."""
    size = options.fixed_column_count
    (dense, groups), selected = solution.coefs, solution.selected
    xp = dense.__array_namespace__()
    root_scale = xp.sqrt(xp.asarray(solution.scale))
    record = {
        "parameters": dense[:size],
        "lam": xp.exp(
            selected.params[: model.penalty_count]
            if inputs.fixed.log_lam is None
            else inputs.fixed.log_lam
        ),
        "edf": solution.edf,
        "sigma": options.estimator.family.get_sigma(solution.scale, solution.dispersion),
        "status": solution.status,
    }
    if groups is not None:
        record["effects"] = xp.concatenate([dense[size:], groups.ravel()])
    if len(selected.params) or solution.residual is not None:
        entries = compute_factor_entries(
            selected.params, selected.is_infinite, model.reparameterization.to_theta
        )
        record["components"] = options.components.compute_values(
            entries, root_scale, solution.residual
        )
    return record


def _refit_replicate(
    options: _RefitOptions,
    model: WorkingModel,
    original: Observations,
    inputs: SearchInputs,
    y: Array,
    counts: Array,
    targets: Array | None = None,
) -> dict[str, Array]:
    """Refit on the response `y` and `counts`; see `Replication.refit`."""
    estimator, size = options.estimator, options.fixed_column_count
    if not estimator.family.has_additive_errors:  # a scheme pads y with 0, which may be invalid
        y = jnp.where(original.counts == 0, original.y, y)
    groups, rows = model.design.groups, Observations(y, original.weights, counts)
    if (
        options.counts_copy_groups
        and isinstance(groups, ProductBlock)
        and isinstance(groups.outer, IndicatorBlock)
    ):
        group_counts, original_group_counts = (
            jax.ops.segment_sum(c, groups.outer.codes, groups.cell_count)
            for c in (counts, original.counts)
        )
        model = replace(
            model, group_multiplicities=group_counts / jnp.maximum(original_group_counts, 1)
        )
    solution = estimator.fit(model, rows, inputs)
    record = _build_record(options, model, inputs, solution)
    if targets is not None:
        linearized = build_gaussian_equivalent(estimator.family, model, rows, solution)
        correction = estimator.compute_precision_correction(model, rows, solution)
        inverse = compute_posterior(model, linearized, solution, correction).inverse.dense
        record["se"] = jnp.sqrt(
            solution.scale * jnp.sum(targets @ inverse[:size, :size] * targets, axis=1)
        )
    return record


def simulate_response(
    estimator: Estimator,
    model: WorkingModel,
    rows: Observations,
    solution: WorkingSolution,
    key: Array,
) -> Array:
    """Draw a response (N,) with the fitted smooths and new random effects and errors."""
    (dense, groups), params = solution.coefs, solution.selected.params
    root_scale = jnp.sqrt(solution.scale)
    if groups is not None:
        key, effects_key = replicate_key(key, 0), replicate_key(key, 1)
        draws = root_scale * generate_normal(effects_key, dense.size + groups.size)
        groups = model.random.apply_group_factor(params, draws[dense.size :].reshape(groups.shape))
        is_random = ~jnp.any(model.reparameterization.to_coef != 0, axis=0)
        precision = model.penalty.compute_total(jnp.exp(params[: model.penalty_count]))[1]
        spherical = draws[: dense.size] / jnp.sqrt(jnp.where(is_random, precision, 1))
        dense = jnp.where(is_random, model.random.apply_factor(params, spherical), dense)
    eta = add_offset(model, model.design.matvec(Coefficients(dense, groups)))
    family = estimator.family
    if family.has_additive_errors:
        rows = reweight_rows(model, rows, solution.log_sigma)
        residuals = build_residual_structure(model, rows, solution.residual)
        errors = residuals.sample(generate_normal(key, len(eta)))
        return eta + family.get_sigma(solution.scale, solution.dispersion) * errors
    dispersion = family.get_dispersion(solution.scale, solution.dispersion)
    return family.sample(key, family.link_function.inverse(eta), rows.weights, dispersion)

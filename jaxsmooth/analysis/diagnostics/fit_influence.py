"""The influence of each row on an additive or mixed model."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array, lax
from jax.tree_util import register_dataclass

from jaxsmooth.analysis import prediction
from jaxsmooth.analysis.diagnostics.influence import Influence, compute_jackknife_error
from jaxsmooth.batch.sizes import check_result_size
from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.estimation.solver import SearchInputs, WarmStart
from jaxsmooth.core.model.working_model import WorkingModel
from jaxsmooth.core.numerics.pytrees import AnyArray, static
from jaxsmooth.data.columns import Data
from jaxsmooth.fitting.compiled_functions import Estimator
from jaxsmooth.fitting.estimate import Estimate
from jaxsmooth.runtime.compilation import compile_function
from jaxsmooth.runtime.padding import pad_rows

MAX_GIGABYTES = 4


@register_dataclass
@dataclass(frozen=True)
class _InfluenceOptions:
    estimator: Estimator
    fixed_column_count: int = static()  # the leading columns that are not random effects


def compute_influence(estimate: Estimate, new: Data | None) -> Influence:
    builder, settings = estimate.builder, estimate.settings
    spec, frame, random = builder.spec, builder.table, builder.random
    if builder.series is not None:
        raise ValueError(
            "influence() varies each row's count, which needs independent errors. With AR(1) "
            "errors, jackknife() omits each series."
        )
    rows = builder.build_observations()
    target = prediction.PredictionTarget(scale="link", random=False)
    linear_map = None if new is None else prediction.build_linear_map(estimate, new, target)
    column_count = spec.size + (0 if linear_map is None else len(linear_map.index))
    check_result_size(
        "The influence values",
        8.0 * frame.n * column_count,
        MAX_GIGABYTES,
        "Use fewer new rows or a smaller k.",
    )
    has_one_factor = random.terms and not random.ordinary
    groups = (
        (pad_rows(frame.randoms[0].codes, len(rows.y)), np.ones(random.group_count))
        if has_one_factor
        else None
    )
    inputs = settings.build_search_inputs(builder)._replace(
        group_class_codes=None, warm_start=WarmStart(estimate.solution.selected.params)
    )
    by_row, by_group = _compute_count_derivatives(
        _InfluenceOptions(settings.estimator, spec.size), estimate.model, rows, inputs, groups
    )
    by_row = by_unit = by_row[: frame.n]
    if random.terms:  # with several factors, no units are known to be independent
        by_unit = by_group[: len(random.terms[0].levels)] if groups else np.nan * by_row[:1]

    def map_effects(matrix: np.ndarray, labels: pd.Index) -> tuple[pd.DataFrame, pd.Series]:
        effects = pd.DataFrame(by_row[:, : spec.size] @ matrix.T, frame.index, labels)
        return effects, compute_jackknife_error(by_unit[:, : spec.size] @ matrix.T, labels)

    coef, se = map_effects(spec.to_coef, pd.Index(spec.coef_names))
    curve = curve_se = None
    if linear_map is not None:
        curve, curve_se = map_effects(
            linear_map.matrix + 0 * np.c_[linear_map.offset], linear_map.index
        )
    log_lam = pd.DataFrame(by_row[:, spec.size : -1], frame.index, builder.lam_names)
    sigma = pd.Series(by_row[:, -1], frame.index, name="sigma")
    return Influence(coef, sigma, se, curve, curve_se, log_lam)


@compile_function
def _compute_count_derivatives(
    options: _InfluenceOptions,
    model: WorkingModel,
    rows: Observations,
    inputs: SearchInputs,
    groups: tuple[AnyArray, AnyArray] | None,
) -> tuple[AnyArray, AnyArray]:
    """Differentiate the first `fixed_column_count` coefficients, log λ and σ: one column each.

    The results are with respect to each row's count and each group's multiplicity. `groups` is the
    rows' group codes and unit multiplicities, or None.
    """
    codes, ones = groups or (None, jnp.ones(0))

    def compute_outputs(counts: Array, multiplicities: Array) -> Array:
        weighted_model = model
        if codes is not None:
            weighted_model = replace(model, group_multiplicities=multiplicities)
            counts = counts * multiplicities[codes]
        solution = options.estimator.fit(weighted_model, rows._replace(counts=counts), inputs)
        coefs = solution.coefs.dense[: options.fixed_column_count]
        log_lam = solution.selected.params[: model.penalty_count]
        sigma = options.estimator.family.get_sigma(solution.scale, solution.dispersion)
        return jnp.concatenate([coefs, log_lam, sigma[None]])

    values, pullback = jax.vjp(compute_outputs, rows.counts, ones)
    by_row, by_group = lax.map(pullback, jnp.eye(len(values)))
    return by_row.T, by_group.T

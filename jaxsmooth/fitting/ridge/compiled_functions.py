"""The JAX functions behind `js.ridge`: the fit, a replicate, and derivatives in the counts."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.estimation.ridge.stages import RidgeIntermediates, RidgeWarmStart, fit_ridge
from jaxsmooth.core.numerics.status import Status
from jaxsmooth.runtime.compilation import compile_function
from jaxsmooth.runtime.padding import get_padded_size

WIDE_ROW_MULTIPLE = 16  # with more predictors than rows, the cost is cubic in the padded row count
MAX_DERIVATIVE_FLOATS = 2**24  # in one batch of derivatives
MAX_FAST_DERIVATIVE_ROWS = 256


@jax.tree_util.register_static
@dataclass(frozen=True)
class RidgeMethod:
    """The static options of a fit. `rule` is None for a fixed k."""

    rule: str | None
    estimator: str


class RidgeInputs(NamedTuple):
    """A fit's inputs other than the response and the counts, with padded rows."""

    X: ArrayLike
    weights: ArrayLike
    offset: ArrayLike
    k: ArrayLike
    t: ArrayLike
    method: RidgeMethod
    warm_start: RidgeWarmStart | None = None


def get_padded_row_count(n: int, p: int) -> int:
    """The number of rows to which a design of `n` rows and `p` predictors is padded."""
    wide_size = min(-(-n // WIDE_ROW_MULTIPLE) * WIDE_ROW_MULTIPLE, get_padded_size(n))
    return wide_size if p >= wide_size else get_padded_size(n)


@compile_function
def fit(inputs: RidgeInputs, y: Array, counts: Array, intercept_row: Array) -> dict[str, Array]:
    """A replicate's record, plus the entries that the fit's reports need."""
    stages = _run_stages(inputs, y, counts)
    shrunk, unshrunk = stages.shrunk, stages.unshrunk
    intercept_se = stages.compute_standard_errors(intercept_row[None], is_shrunk=True)
    return _build_record(stages) | {
        "se": jnp.append(intercept_se, stages.solution.se),
        "robust_weights": shrunk.robust_weights,
        "pseudo_response": stages.response_center + shrunk.response / stages.design.root_weights,
        "error_scale": shrunk.error_scale,
        "effective_k": stages.effective_k,
        "unshrunk_sigma": unshrunk.sigma,
        "unshrunk_error_scale": unshrunk.error_scale,
        "k_steps": stages.k_step_count,
    }


def refit_with_unshrunk(
    inputs: RidgeInputs, y: Array, counts: Array, targets: Array | None = None
) -> dict[str, Array]:
    """A replicate of a fit that has a solution at k = 0. It fails if it has no such solution."""
    stages = _run_stages(inputs, y, counts)
    record = _build_record(stages)
    status = jnp.where(stages.unshrunk.converged, record["status"], Status.NOT_CONVERGED)
    record["status"] = jnp.where(stages.has_unshrunk, status, Status.RANK_DEFICIENT)
    if targets is not None:
        record["se"] = stages.compute_standard_errors(targets, is_shrunk=False)
    return record


def refit(
    inputs: RidgeInputs, y: Array, counts: Array, targets: Array | None = None
) -> dict[str, Array]:
    """A replicate of a fit that has no solution at k = 0."""
    stages = _run_stages(inputs, y, counts)
    record = _build_record(stages)
    del record["unshrunk"]
    if targets is not None:
        record["se"] = stages.compute_standard_errors(targets, is_shrunk=True)
    return record


def simulate_response(mean: Array, standard_deviation: Array, key: Array) -> Array:
    return mean + standard_deviation * jax.random.normal(key, mean.shape)


@partial(compile_function, max_fast_compile_rows=MAX_FAST_DERIVATIVE_ROWS)
def differentiate_in_counts(inputs: RidgeInputs, y: Array, counts: Array) -> Array:
    """The derivatives of the parameters, k and σ in each row's count: (rows, p + 3)."""

    def compute_outputs(counts: Array) -> Array:
        record = _build_record(_run_stages(inputs, y, counts))
        return jnp.concatenate([record["parameters"], record["lam"], record["sigma"][None]])

    n, p = np.shape(inputs.X)
    batch_size = max(MAX_DERIVATIVE_FLOATS // (n * p), 1)
    if p >= n:
        jvp = jax.linearize(compute_outputs, counts[:n])[1]
        return lax.map(jvp, jnp.eye(n), batch_size=batch_size)
    vjp = jax.vjp(compute_outputs, counts)[1]
    return lax.map(vjp, jnp.eye(p + 3), batch_size=batch_size)[0].T


def _run_stages(inputs: RidgeInputs, y: Array, counts: Array) -> RidgeIntermediates:
    X, weights, offset, k, t = (jnp.asarray(value) for value in inputs[:5])
    observations = Observations(y[: len(X)] - offset, weights, counts[: len(X)])
    method = inputs.method
    return fit_ridge(X, observations, k, method.rule, method.estimator, t, inputs.warm_start)


def _build_record(stages: RidgeIntermediates) -> dict[str, Array]:
    solution = stages.solution
    unshrunk = stages.standardization.to_coefficients(stages.unshrunk.theta)
    unshrunk = unshrunk.at[0].add(stages.response_center)
    return {
        "parameters": jnp.append(solution.intercept, solution.coef),
        "unshrunk": jnp.where(stages.has_unshrunk & stages.unshrunk.converged, unshrunk, jnp.nan),
        "lam": solution.k[None],
        "edf": solution.edf,
        "sigma": solution.sigma,
        "status": solution.status,
    }

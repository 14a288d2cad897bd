"""The `Replication` of a ridge fit: how the bootstrap refits it."""

from functools import cache, partial

import numpy as np
from jax.tree_util import Partial

from jaxsmooth.core.estimation.ridge.mm.search import estimate_search_floats
from jaxsmooth.core.estimation.ridge.stages import RidgeWarmStart
from jaxsmooth.fitting.linearization import Linearization
from jaxsmooth.fitting.protocols import Replication
from jaxsmooth.fitting.ridge.compiled_functions import refit, refit_with_unshrunk, simulate_response
from jaxsmooth.fitting.ridge.result import RidgeResult
from jaxsmooth.runtime.padding import get_padded_size, pad_rows

# If every leverage is smaller, the residuals depend little on the robust scale, so Huber's
# equations have one solution and a replicate may start from the original fit.
MAX_WARM_START_LEVERAGE = 0.125
# With more rejected rows, they can determine the S-estimate of a resample.
MAX_WARM_START_REJECTED_FRACTION = 0.2


def build_ridge_replication(result: RidgeResult) -> Replication:
    """Errors are resampled about the fit at k = 0 if it exists, since that fit is unbiased."""
    problem, record, has_unshrunk = result.problem, result.record, result.has_unshrunk
    n, q = problem.working_design.shape
    center_key, k = ("unshrunk", 0.0) if has_unshrunk else ("parameters", result.effective_k)
    fitted = problem.working_design @ record[center_key] + problem.offset
    leverage = result.spectrum.compute_leverage(k)
    sigma = record["unshrunk_sigma" if has_unshrunk else "sigma"]
    is_rejected = result.spectrum.weights == 0
    has_stable_solution = (
        leverage.max() < MAX_WARM_START_LEVERAGE
        and is_rejected.mean() < MAX_WARM_START_REJECTED_FRACTION
    )

    inputs, bias_covariance = problem.inputs, None
    if not has_unshrunk:
        bias_covariance = record["error_scale"] ** 2 * result.spectrum.compute_bias_covariance(k)
    elif problem.is_robust and sigma > 0 and has_stable_solution:
        inputs = inputs._replace(warm_start=RidgeWarmStart(record["unshrunk"], sigma))
    size, row_count = get_padded_size(n), np.shape(inputs.X)[0]
    keys = {center_key, "parameters", "lam", "edf", "sigma", "status"}
    forms_design = problem.k == "loocv" or q > row_count or row_count * q * q > 2**24
    float_count = row_count * (8 + 3 * q * forms_design) + 8 * min(q, row_count) ** 2
    if problem.rejects_rows:
        float_count += 8 * row_count if inputs.warm_start else estimate_search_floats(row_count)
    return Replication(
        table=problem.frame,
        refit=Partial(refit_with_unshrunk if has_unshrunk else refit, inputs),
        refit_subset=Partial(refit, inputs),
        coef_map=problem.to_coefficients(np.eye(q)).T,
        coef_names=problem.coef_names,
        lam_names=["k"],
        component_names=[],
        estimate={key: record[key] for key in keys},
        bias_covariance=bias_covariance,
        residual_model=lambda: (fitted, leverage),
        linearization=cache(partial(_linearize_ridge, result, k)),
        # A rejected row keeps its response: on the fit, its leverage would reduce the variance.
        simulate=Partial(
            simulate_response,
            pad_rows(np.where(is_rejected, problem.frame.y, fitted), size),
            pad_rows(~is_rejected * sigma / np.sqrt(problem.weights), size),
        ),
        groups={},
        default_scheme="wild",
        uses_cross_validation=problem.k in ("gcv", "loocv"),
        floats_per_replicate=float_count,
        is_robust=problem.is_robust,
        is_rejected=is_rejected,
        counts_act_as_weights=not problem.is_robust and problem.k != "loocv",
    )


def _linearize_ridge(result: RidgeResult, k: float) -> Linearization:
    """The least-squares ridge estimator of the parameters, within the row space of the design."""
    problem, spectrum = result.problem, result.spectrum
    _, eigenvalues, right = spectrum.decomposition
    root = np.zeros((len(right) + 1, spectrum.rank + 1))
    root[1:, 1:] = spectrum.inverse_norm[:, None] * right / np.sqrt(eigenvalues + k)
    root[0] = np.append(spectrum.weights.sum() ** -0.5, -spectrum.mean @ root[1:, 1:])

    def get_rows(indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        design = np.sqrt(spectrum.weights[indices, None]) * problem.working_design[indices]
        return design, design @ root @ root.T

    return Linearization(problem.frame.n, root, get_rows)

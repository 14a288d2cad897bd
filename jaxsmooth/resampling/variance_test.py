"""The likelihood-ratio test of a zero variance, calibrated by simulation.

For a spline, its null distribution is not a χ² mixture (Crainiceanu and Ruppert, 2004).
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxsmooth import batch
from jaxsmooth.batch.random import make_key_data
from jaxsmooth.batch.sizes import check_count
from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.estimation.search_space import LOG_LAM_MARGIN
from jaxsmooth.core.estimation.solver import SearchInputs
from jaxsmooth.core.factorizations.memory import count_factorization_floats
from jaxsmooth.core.model.working_model import WorkingModel
from jaxsmooth.core.numerics.status import Status
from jaxsmooth.core.numerics.validation import check_choice
from jaxsmooth.fitting.compiled_functions import Estimator, run_fit
from jaxsmooth.fitting.estimate import Estimate
from jaxsmooth.resampling import refitting

ZERO_TOLERANCE = 1e-6  # a statistic below this is 0
NULL_MODEL_LOG_LAM_OFFSET = 25.0  # this far above `log_lam_range`, a penalized term is 0


@dataclass(frozen=True, eq=False)
class VarianceTest:
    """The result of a likelihood-ratio test that a variance is 0.

    Attributes:
        term: The label of the tested term.
        statistic: 2(ℓ₁ − ℓ₀), from the log-likelihoods with and without the variance. They are
            restricted, unless the fit has one or more quadrature points.
        p_value: (1 + the number of `simulated` values ≥ `statistic`) / (1 + simulations).
        simulated: (simulations,) statistics of data drawn from the null model. A failed simulation
            is NaN, and counts as exceeding `statistic`.
    """

    term: str
    statistic: float
    p_value: float
    simulated: np.ndarray = field(repr=False)


def run_variance_test(
    estimate: Estimate, term: str | None, simulations: int, seed: int, **options: Any
) -> VarianceTest:
    count, key = check_count("simulations", simulations), make_key_data(seed)
    if not estimate.family.has_likelihood:
        raise ValueError(
            f"The {estimate.family.name} family has no likelihood to test with; see fit.terms"
        )
    term, is_tested = _find_tested_penalties(estimate, term)
    full = estimate.refit_by_likelihood(
        "ml" if estimate.settings.uses_marginal_likelihood else "reml"
    )
    estimator, model = full.settings.estimator, full.model
    # Shifting the tested log λ range upward lets the same compiled program fit the null model.
    null_range = np.where(
        is_tested[:, None],
        model.log_lam_range[:, 1:] + LOG_LAM_MARGIN + NULL_MODEL_LOG_LAM_OFFSET,
        model.log_lam_range,
    )
    null_model = replace(model, log_lam_range=null_range)
    solution, _ = run_fit(estimator, null_model, full.builder.build_response(), SearchInputs())
    null = Estimate(full.builder, full.settings, solution)
    if max(full.solution.status, null.solution.status) >= Status.NOT_CONVERGED:
        raise ValueError(f"The test needs fits with and without {term!r}, and one did not converge")

    statistic = float(compute_statistic(full.solution.loglik, null.solution.loglik))
    candidates = [(estimator, model), (estimator, null_model)]
    simulated = compute_statistic(*simulate_logliks(null, candidates, count, key, **options))
    return VarianceTest(term, statistic, compute_simulated_p_value(statistic, simulated), simulated)


def simulate_logliks(
    null: Estimate,
    candidates: Sequence[tuple[Estimator, WorkingModel]],
    count: int,
    key: Any,
    **options: Any,
) -> list[np.ndarray]:
    """Return each candidate's log-likelihoods (count,) on the same responses drawn from `null`."""
    replication, rows = refitting.build_replication(null), null.builder.build_observations()
    jobs = [
        batch.Job(
            Partial(_compute_simulated_loglik, estimator, model, rows, replication.simulate, key),
            count,
            replication.floats_per_replicate + count_factorization_floats(model, False),
        )
        for estimator, model in candidates
    ]
    return batch.run(jobs, **options)


def compute_simulated_p_value(statistic: float, simulated: np.ndarray) -> float:
    """A failed simulation is NaN, and counts as exceeding `statistic`."""
    count = len(simulated)
    if failure_count := np.isnan(simulated).sum():
        message = f"{failure_count} of {count} simulations failed, and count against rejecting"
        warnings.warn(message, RuntimeWarning, stacklevel=4)
    return float(1 + np.sum(~(simulated < statistic))) / (1 + count)


def _find_tested_penalties(estimate: Estimate, term: str | None) -> tuple[str, np.ndarray]:
    """Return the term's label, and the mask of the λ that are infinite in the null model."""
    builder, spec = estimate.builder, estimate.builder.spec
    names, smooths = builder.lam_names, builder.encoder.formula.smooths
    penalty_indices: dict[str, set[int]] = {name: {j} for j, name in enumerate(names)}
    for component in spec.components:
        indices = np.flatnonzero(spec.diagonals[:, component.start : component.stop].any(axis=1))
        for label in (component.label, smooths[component.term].label):
            penalty_indices.setdefault(label, set()).update(indices)
    for effect in builder.random.terms:
        labels = (effect.label, f"({effect.label})")
        if effect.structure.is_penalty:
            penalty_indices[effect.label] = {names.index(name) for name in effect.lam_names}
        elif term in (*labels, effect.group) or (term is None and not names):
            raise ValueError(
                f"({effect.label}) has correlated effects. Write it with || to test one variance."
            )
    if not names:
        raise ValueError("This model has no variance to test: it has no smooth or random term")
    term = names[0] if term is None and len(names) == 1 else term
    check_choice("term", term, penalty_indices)
    return str(term), np.isin(np.arange(len(names)), list(penalty_indices[str(term)]))


def compute_statistic(full: Any, null: Any) -> np.ndarray:
    statistic = 2 * (full - null)
    return np.where(statistic < ZERO_TOLERANCE, 0, statistic)


def _compute_simulated_loglik(
    estimator: Estimator,
    model: WorkingModel,
    rows: Observations,
    simulate: Partial,
    key: Array,
    i: Array,
) -> Array:
    solution = estimator.fit(
        model, rows._replace(y=simulate(batch.replicate_key(key, i))), SearchInputs()
    )
    return jnp.where(solution.status < Status.NOT_CONVERGED, solution.loglik, jnp.nan)

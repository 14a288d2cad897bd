"""The parameters from which `Specification.simulate` draws a response."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from jaxsmooth.analysis.array_model import ArrayModel
from jaxsmooth.core.design.design_matrix import Coefficients
from jaxsmooth.core.estimation.log_sigma import DispersionSolution
from jaxsmooth.core.estimation.search_space import SelectedParameters
from jaxsmooth.core.estimation.solver import WorkingSolution
from jaxsmooth.core.families.base import Family
from jaxsmooth.core.numerics.namespaces import get_namespace
from jaxsmooth.core.numerics.pytrees import AnyArray
from jaxsmooth.core.numerics.validation import check_choice
from jaxsmooth.fitting.estimate import Estimate
from jaxsmooth.fitting.model_builder import ModelBuilder
from jaxsmooth.resampling.refitting import simulate_response

MIN_DEVIATION = 1e-60  # replaces a standard deviation of 0, whose ratios to others must be finite


class TrueParameters(NamedTuple):
    coef: AnyArray
    sd: AnyArray  # of each effect of each random term
    corr: AnyArray  # of each pair of effects of each random term
    noise: AnyArray  # σ for additive errors, and else the dispersion
    residual: AnyArray  # as in `WorkingSolution`
    log_sigma: DispersionSolution | None = None  # None for a constant σ

    @classmethod
    def from_builder(cls, builder: ModelBuilder, family: Family) -> "TrueParameters":
        """Coefficients and correlations of 0, and standard deviations of 1."""
        structures = [term.structure for term in builder.random.terms]
        return cls(
            np.zeros(len(builder.spec.coef_names)),
            np.ones(sum(structure.deviation_count for structure in structures)),
            np.zeros(sum(len(structure.get_pairs()) for structure in structures)),
            np.float64(family.dispersion or 1),
            builder.series and np.float64(0),
        )

    @classmethod
    def from_estimate(cls, estimate: Estimate) -> "TrueParameters":
        spec, components = estimate.builder.spec, estimate.components
        error_count = components.has_residual + components.has_autocorrelation
        rows = slice(len(spec.lam_names), len(components.labels) - error_count)
        values = estimate.component_values[rows]
        is_sd = np.array([kind == "sd" for *_, kind in components.labels[rows]], bool)
        noise = estimate.sigma if estimate.family.has_additive_errors else estimate.dispersion
        coef, residual = spec.to_coef @ estimate.parameters, estimate.solution.residual
        return cls(
            coef, values[is_sd], values[~is_sd], noise, residual, estimate.solution.log_sigma
        )

    def update(self, builder: ModelBuilder, family: Family, **values: Any) -> "TrueParameters":
        """Substitute the arguments of `simulate` that are parameters."""
        noise_name = "sigma" if family.has_additive_errors else "dispersion"
        for name in ("sigma", "dispersion"):
            if values[name] is not None and (name != noise_name or family.dispersion is None):
                remedy = "" if family.dispersion is None else f"; pass {noise_name}="
                raise ValueError(f"The {family.name} family has no parameter {name}{remedy}")
        coef_indices = {name: [i] for i, name in enumerate(builder.spec.coef_names)}
        terms = builder.random.terms
        effect_indices = _index_by_term(builder, [len(term.deviation_names) for term in terms])
        pair_indices = _index_by_term(builder, [len(term.structure.get_pairs()) for term in terms])
        noise, residual = np.reshape(self.noise, 1), self.residual
        if (correlation := values["residual_correlation"]) is not None:
            if builder.series is None:
                raise ValueError("residual_correlation needs a model with correlation=")
            correlation = _substitute("residual_correlation", correlation, np.zeros(1), {}, -1, 1)
            residual = builder.series.spec.to_coordinate(correlation[0])
        return TrueParameters(
            _substitute("coef", values["coef"], self.coef, coef_indices, -np.inf, np.inf),
            _substitute("sd", values["sd"], self.sd, effect_indices, 0, np.inf),
            _substitute("corr", values["corr"], self.corr, pair_indices, -1, 1),
            _substitute(noise_name, values[noise_name], noise, {}, 0, np.inf)[0],
            residual,
            self.log_sigma,
        )


@jax.jit
def draw_response(problem: ArrayModel, truth: TrueParameters, key: Array) -> Array:
    """Draw new random effects and errors on the rows of `problem`."""
    family, model = problem.estimator.family, problem.model
    noise, count = jnp.maximum(truth.noise, MIN_DEVIATION), model.penalty_count
    scale = noise**2 if family.has_additive_errors else noise if family.has_scale else jnp.ones(())
    entries, sd, corr = jnp.ones(count + model.random.theta_count), truth.sd, truth.corr
    for structure in problem.layout.structures:
        size, pairs = structure.size, structure.get_pairs()
        factor = _factorize_correlations(size, dict(zip(pairs, corr, strict=False)))
        for (i, j), index in structure.build_sparse_factor(np.arange(len(entries))).items():
            deviation = jnp.maximum(sd[structure.deviation_indices[i]], MIN_DEVIATION)
            entries = entries.at[index].set(deviation / jnp.sqrt(scale) * factor[i, j])
        sd, corr = sd[structure.deviation_count :], corr[len(pairs) :]
    reparameterization, groups = model.reparameterization, model.design.groups
    theta = reparameterization.from_theta @ entries[count:]
    params = jnp.concatenate([-2 * jnp.log(entries[:count]), theta])
    effects = None if groups is None else jnp.zeros((groups.cell_count, groups.width))
    unused: Any = None
    solution = WorkingSolution(
        Coefficients(reparameterization.from_coef @ truth.coef, effects),
        SelectedParameters(params, unused, unused, unused),
        edf=unused,
        scale=scale,
        dispersion=noise,
        loglik=unused,
        status=unused,
        residual=truth.residual,
        log_sigma=truth.log_sigma,
    )
    y = simulate_response(problem.estimator, model, problem.rows, solution, key)
    is_valid = (problem.rows.weights > 0) & jnp.all(jnp.append(truth.sd, truth.noise) >= 0)
    return jnp.where(is_valid, y, jnp.nan)


def _factorize_correlations(size: int, corr: dict[tuple[int, int], Array]) -> dict:
    """The entries of a correlation matrix's Cholesky factor. They are NaN if it is indefinite."""
    factor: dict[tuple[int, int], Any] = {}
    for i in range(size):
        for j in range(i + 1):
            residual = corr.get((j, i), float(i == j)) - sum(
                factor[i, k] * factor[j, k] for k in range(j)
            )
            factor[i, j] = jnp.sqrt(residual + 1e-14) if i == j else residual / factor[j, j]
    return factor


def _index_by_term(builder: ModelBuilder, counts: Sequence[int]) -> dict[str, list[int]]:
    """The indices of each grouping factor's and each term's entries, given the terms' `counts`."""
    indices: dict[str, list[int]] = defaultdict(list)
    start = 0
    for term, count in zip(builder.random.terms, counts, strict=True):
        for name in (term.group, term.label):
            indices[name] += range(start, start + count)
        start += count
    return {name: values for name, values in indices.items() if values}


def _substitute(
    name: str,
    value: Any,
    defaults: np.ndarray,
    indices: dict[str, list[int]],
    lower: float,
    upper: float,
) -> AnyArray:
    """`defaults` with `value` substituted: a scalar, a vector, or a dict of those by `indices`."""
    if value is None:
        return defaults
    if not len(defaults):
        raise ValueError(f"{name} does not apply: no random term of the formula has that parameter")
    parts = [(name, list(range(len(defaults))), value)]
    if isinstance(value, Mapping | pd.Series):
        for key in value.keys():  # noqa: SIM118  a Series iterates over its values
            check_choice(f"a key of {name}", key, indices)
        parts = [(f"{name}[{key!r}]", indices[key], part) for key, part in value.items()]
    result: AnyArray = defaults
    for label, positions, part in parts:
        xp = get_namespace(part)
        array = xp.asarray(part, float)
        if array.shape not in ((), (len(positions),)):
            raise ValueError(
                f"{label} must be a number or have shape ({len(positions)},); got {array.shape}"
            )
        if xp is np and not ((array >= lower) & (array <= upper) & np.isfinite(array)).all():
            raise ValueError(f"{label} must be finite and from {lower} to {upper}; got {part!r}")
        result = jnp.asarray(result).at[np.array(positions)].set(array)
    return result

"""A fit for each response column. They share one design, with its knots and constraints."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from jax.tree_util import Partial

from jaxsmooth import batch
from jaxsmooth.analysis.array_model import ArrayModel
from jaxsmooth.core.families.base import LossKind
from jaxsmooth.core.numerics.status import Status
from jaxsmooth.data.columns import Data
from jaxsmooth.fitting.components import VarianceComponents
from jaxsmooth.fitting.data_checks import check_data
from jaxsmooth.fitting.dispersion import replace_rows
from jaxsmooth.fitting.model_builder import ModelBuilder
from jaxsmooth.fitting.preparation import prepare_model
from jaxsmooth.fitting.settings import FitSettings
from jaxsmooth.formula.expressions import make_column
from jaxsmooth.formula.parser import parse_formula
from jaxsmooth.resampling.many_fits import inputs
from jaxsmooth.resampling.many_fits.collection import FitCollection
from jaxsmooth.resampling.many_fits.solving import (
    DesignFits,
    FitOutputs,
    build_job,
    get_padded_count,
    solve_problem,
)
from jaxsmooth.runtime.padding import allocate_aligned, pad_rows
from jaxsmooth.runtime.settings import use_serial_blas
from jaxsmooth.serialization.schema import State

# In fits × rows × columns². Beside incomplete responses, complete ones get a second program, which
# factorizes the design once, only if that saves more time than its compilation takes.
MIN_SHARED_WORK = 2e9
COPY_BLOCK_FLOATS = 2**16  # a block stays in the CPU's cache while it is checked for NaN


@dataclass(frozen=True, eq=False)
class ResponseFits(FitCollection):
    responses: np.ndarray  # (fits, n), with NaN for missing values

    @classmethod
    def run(
        cls, formula: str, data: Data, responses: Any, fit_options: dict, run_options: dict
    ) -> Self:
        if not str(formula).lstrip().startswith("~"):
            raise ValueError(
                f'With responses=, formula has no left-hand side, as in "~ s(x)"; got {formula!r}'
            )
        frame = inputs.convert_data(data)
        table = inputs.convert_responses(responses, frame)
        text = f"`{inputs.PLACEHOLDER_NAME}` {formula.strip()}"
        if parse_formula(text).dot is not None:
            frame = frame.loc[:, ~frame.columns.isin(table.columns)]
        frame = frame.assign(**{inputs.PLACEHOLDER_NAME: 1.0})
        with use_serial_blas():
            builder, settings = prepare_model(text, frame, **fit_options)
            check_data(builder, settings)
            problem = ArrayModel.from_builder(builder, settings)
        values, rows = inputs.encode_responses(table, settings.response_kind), builder.table.columns
        values = values if rows.positions is None else values[:, rows.positions]
        shape = get_padded_count(len(values)), len(problem.rows.y)
        padded, is_incomplete = _pad_matrix(values, shape)
        values, labels = padded[: len(values), : builder.table.n], table.columns.copy(deep=True)
        _check_trials(builder, settings, labels, values)
        outputs = _solve_responses(builder, problem, padded, is_incomplete, run_options)
        for index in _find_sparse_responses(builder, values, is_incomplete):
            outputs.records["status"][index] = max(
                outputs.records["status"][index],
                _get_input_status(builder, settings, labels[index], values[index]),
            )
        design = DesignFits.from_outputs(builder, settings, np.arange(len(values)), outputs)
        return cls(formula, labels, [design], values)

    def build_builder(self, index: int) -> ModelBuilder:
        builder = self.designs[0].estimate.builder
        return _replace_response(builder, self.labels[index], self.responses[index])

    def predict_by_group(self, new: Data, scale: str, random: bool) -> np.ndarray:
        raise ValueError("These fits are by response, so each applies to every row; use predict")

    def to_state(self) -> State:
        state = {"formula": self.formula, "labels": self.labels, "responses": self.responses}
        return state | {"design": self.designs[0].to_state()}

    @classmethod
    def from_state(cls, state: State) -> Self:
        designs = [DesignFits.from_state(state["design"])]
        return cls(state["formula"], state["labels"], designs, state["responses"])


def _pad_matrix(values: np.ndarray, shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """A copy of `values` padded with 0 to `shape`, and whether each of its rows has NaN."""
    padded, (count, n) = allocate_aligned(shape, values.dtype), values.shape
    padded[count:], has_nan, step = 0, np.empty(count, bool), -(-COPY_BLOCK_FLOATS // n)
    for start in range(0, count, step):
        block = slice(start, min(start + step, count))
        padded[block, :n], padded[block, n:] = values[block], 0
        has_nan[block] = np.isnan(padded[block]).any(axis=1)
    return padded, has_nan


def _solve_responses(
    builder: ModelBuilder,
    problem: ArrayModel,
    padded: np.ndarray,
    is_incomplete: np.ndarray,
    run_options: dict,
) -> FitOutputs:
    """The outputs of the leading rows of `padded`, in their order."""
    family = problem.estimator.family
    components = VarianceComponents.from_builder(builder, family.has_scale)
    is_quadratic = family.loss_kind is LossKind.QUADRATIC
    shared_work = is_quadratic * np.sum(~is_incomplete) * builder.table.n * float(builder.size) ** 2
    is_masked = is_incomplete | (is_incomplete.any() and shared_work < MIN_SHARED_WORK)
    jobs, order = [], []
    for solve, indices in [
        (_solve_complete, np.flatnonzero(~is_masked)),
        (_solve_incomplete, np.flatnonzero(is_masked)),
    ]:
        if len(indices):
            task = Partial(solve, problem, components, padded, pad_rows(indices, len(padded)))
            shares_weights = is_quadratic and solve is _solve_complete
            jobs.append(
                build_job(task, problem, len(indices), 2 if is_quadratic else 8, shares_weights)
            )
            order.append(indices)
    positions = np.argsort(np.concatenate(order))
    return jax.tree.map(
        lambda *parts: parts[0] if len(parts) == 1 else np.concatenate(parts)[positions],
        *batch.run(jobs, **run_options),
    )


def _solve_complete(
    problem: ArrayModel, components: VarianceComponents, responses: Array, indices: Array, i: Array
) -> FitOutputs:
    return solve_problem(problem, components, responses[indices[i]])


def _solve_incomplete(
    problem: ArrayModel, components: VarianceComponents, responses: Array, indices: Array, i: Array
) -> FitOutputs:
    y = responses[indices[i]]
    return solve_problem(problem, components, y, jnp.where(jnp.isnan(y), 0, problem.rows.counts))


def _replace_response(builder: ModelBuilder, label: Any, y: np.ndarray) -> ModelBuilder:
    """`builder` with the response `y` (n,), named `label`, on the rows where it is not NaN."""
    encoder, is_present = builder.encoder, ~np.isnan(y)
    if not is_present.any():
        raise ValueError(f"The response {label!r} is missing in every row")
    formula, frame = encoder.formula, builder.table.frame.drop(columns=inputs.PLACEHOLDER_NAME)
    name = inputs.quote_name(label)[1:-1]
    while name in frame or name in formula.variables:
        name += "_"
    variables = {key: value for key, value in formula.variables.items() if key != formula.response}
    formula = replace(
        formula,
        text=f"{name if name.isidentifier() else f'`{name}`'} ~{formula.text.partition('~')[2]}",
        response=name,
        variables={name: make_column(name)} | variables,
    )
    encoder, table = replace(encoder, formula=formula).encode_for_refit(
        frame.assign(**{name: y})[is_present]
    )
    return replace_rows(builder, encoder, table)


def _check_trials(
    builder: ModelBuilder, settings: FitSettings, labels: pd.Index, values: np.ndarray
) -> None:
    """Apply the checks of the numbers of trials to the first response that is a proportion."""
    if settings.family.weights_are_trials:
        for index in np.flatnonzero(((values > 0) & (values < 1)).any(axis=1))[:1]:
            y = np.where((values[index] >= 0) & (values[index] <= 1), values[index], 0)
            check_data(_replace_response(builder, labels[index], y), settings)


def _find_sparse_responses(
    builder: ModelBuilder, values: np.ndarray, is_incomplete: np.ndarray
) -> np.ndarray:
    """The responses with so few rows that the effects might span them, or all be in one group."""
    limit = builder.spec.fixed_effect_functionals.shape[1]
    for term, data in zip(builder.random.terms, builder.table.randoms, strict=True):
        # A known covariance identifies the variance of a term that spans the rows.
        is_independent = term.group not in builder.encoder.covariances
        effect_count = is_independent * len(term.levels) * len(term.names)
        limit += max(effect_count, np.bincount(data.codes).max())
    indices = np.flatnonzero(is_incomplete)
    return indices[(~np.isnan(values[indices])).sum(axis=1) <= limit]


def _get_input_status(
    builder: ModelBuilder, settings: FitSettings, label: Any, y: np.ndarray
) -> Status:
    with suppress(ValueError):
        check_data(_replace_response(builder, label, y), settings)
        return Status.CONVERGED
    return Status.INVALID_INPUT

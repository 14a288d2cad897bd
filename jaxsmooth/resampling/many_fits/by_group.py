"""A fit for each group of rows. Each is the fit of `js.fit` to those rows, with its knots."""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import jax
import numpy as np
import pandas as pd
from jax import Array
from jax.tree_util import Partial

from jaxsmooth import batch
from jaxsmooth.analysis.array_model import ArrayModel
from jaxsmooth.data.columns import WEIGHTS, Data, align_column, read_columns
from jaxsmooth.data.encoder import Encoder
from jaxsmooth.data.label_checks import check_levels, warn_if_no_group_matches
from jaxsmooth.fitting.components import VarianceComponents
from jaxsmooth.fitting.data_checks import check_data
from jaxsmooth.fitting.model_builder import ModelBuilder
from jaxsmooth.fitting.preparation import prepare_model
from jaxsmooth.fitting.settings import FitSettings
from jaxsmooth.fitting.shape_buckets import ModelShape, resize
from jaxsmooth.formula.parser import parse_formula
from jaxsmooth.resampling.many_fits import inputs
from jaxsmooth.resampling.many_fits.collection import FitCollection
from jaxsmooth.resampling.many_fits.solving import (
    DesignFits,
    FitOutputs,
    build_job,
    solve_problem,
)
from jaxsmooth.resampling.many_fits.stacking import stack_problems
from jaxsmooth.runtime.settings import use_serial_blas
from jaxsmooth.serialization.encoder_state import dump_encoder, load_encoder
from jaxsmooth.serialization.schema import State

MAX_REPORTED_WARNINGS = 3


class _Group(NamedTuple):
    position: int  # among the labels
    builder: ModelBuilder
    settings: FitSettings
    problem: ArrayModel


@dataclass(frozen=True, eq=False)
class GroupFits(FitCollection):
    group_encoder: Encoder  # of a formula whose one random term has the groups as its levels
    errors: dict[int, str]  # why a group has no design

    @classmethod
    def run(
        cls, formula: str, data: Data, by: str | Sequence[str], fit_options: dict, run_options: dict
    ) -> Self:
        frame, names = inputs.convert_data(data), [by] if isinstance(by, str) else by
        group_encoder, rows = _split_rows(frame, names)
        if parse_formula(formula).dot is not None:
            frame = frame.drop(columns=names)
        if pd.api.types.is_list_like(weights := fit_options.get("weights")):
            frame = frame.assign(**{WEIGHTS: align_column(WEIGHTS, weights, frame.index).array})
            fit_options = fit_options | {"weights": WEIGHTS}
        labels = group_encoder.random_levels[0]
        with use_serial_blas():
            groups, errors = _prepare_groups(formula, frame, rows, labels, fit_options)
        return cls(formula, labels, _solve_groups(groups, run_options), group_encoder, errors)

    def build_builder(self, index: int) -> ModelBuilder:
        if index in self.errors:
            raise ValueError(f"Group {self.get_label(index)!r}: {self.errors[index]}")
        return self.designs[index - sum(other < index for other in self.errors)].estimate.builder

    def predict_by_group(self, new: Data, scale: str, random: bool) -> np.ndarray:
        groups, frame = self.group_encoder.encode(new), inputs.convert_data(new)
        warn_if_no_group_matches(self.group_encoder, groups)
        codes = groups.randoms[0].codes
        codes = codes if groups.missing is None else np.where(groups.missing, -1, codes)
        values, rows_by_code = np.full(len(codes), np.nan), pd.Series(codes).groupby(codes).indices
        for design in self.designs:
            if (rows := rows_by_code.get(design.indices[0])) is not None:
                values[rows] = self._predict_design(design, frame.iloc[rows], scale, random)[0]
        return values

    def to_state(self) -> State:
        return {
            "formula": self.formula,
            "designs": [design.to_state() for design in self.designs],
            "encoder": dump_encoder(self.group_encoder),
            "errors": self.errors,
        }

    @classmethod
    def from_state(cls, state: State) -> Self:
        encoder = load_encoder(state["encoder"])
        designs = list(map(DesignFits.from_state, state["designs"]))
        return cls(state["formula"], encoder.random_levels[0], designs, encoder, state["errors"])


def _split_rows(frame: pd.DataFrame, names: Sequence[str]) -> tuple[Encoder, list[np.ndarray]]:
    """An encoder of the groups' labels, and the positions of each group's rows."""
    is_list = isinstance(names, list | tuple) and len(names) > 0
    if not is_list or not all(isinstance(name, str) for name in names):
        raise TypeError(
            f"by must be a column's name, or a list of names; got {type(names).__name__}"
        )
    factors, response = ":".join(map(inputs.quote_name, names)), inputs.PLACEHOLDER_NAME
    columns = read_columns(frame, names).series | {response: 1.0}
    encoder, table = Encoder.from_data(f"`{response}` ~ (1 | {factors})", columns)
    check_levels(encoder)
    codes, positions = table.randoms[0].codes, table.columns.positions
    order = np.argsort(codes, kind="stable")
    rows = order if positions is None else positions[order]
    return encoder, np.split(rows, np.cumsum(np.bincount(codes))[:-1])


def _prepare_groups(
    formula: str, frame: pd.DataFrame, rows: list[np.ndarray], labels: pd.Index, fit_options: dict
) -> tuple[list[_Group], dict[int, str]]:
    """Read and check each group's rows. Errors are recorded, and warnings are combined."""
    groups, errors, messages = [], {}, []
    for position, (label, group_rows) in enumerate(zip(labels.tolist(), rows, strict=True)):
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                builder, settings = prepare_model(formula, frame.iloc[group_rows], **fit_options)
                check_data(builder, settings)
                problem = ArrayModel.from_builder(builder, settings, has_shortcuts=False)
                groups.append(_Group(position, builder, settings, problem))
            except ValueError as error:
                errors[position] = str(error)
        messages += [f"Group {label!r}: {warning.message}" for warning in caught or ()]
    if not groups:
        message = Counter(errors.values()).most_common(1)[0][0]
        raise ValueError(f"None of the {len(labels):,} groups can be fitted. {message}")
    if len(messages) > MAX_REPORTED_WARNINGS:
        remainder = f"The other groups have {len(messages) - MAX_REPORTED_WARNINGS:,} more warnings"
        messages[MAX_REPORTED_WARNINGS:] = [remainder]
    if len({_get_fixed_levels(group.builder.encoder) for group in groups}) > 1:
        messages.append(
            "Some groups lack a level of a fixed factor. Its coefficients are NaN there, and a "
            "group without the reference level compares the others with its first level"
        )
    if messages:
        warnings.warn("\n".join(messages), stacklevel=4)
    return groups, errors


def _get_fixed_levels(encoder: Encoder) -> tuple:
    levels = (encoder.state.levels.get(label) for term in encoder.formula.fixed for label in term)
    return tuple(tuple(labels) for labels in levels if labels is not None)


def _solve_groups(groups: list[_Group], run_options: dict) -> list[DesignFits]:
    """The groups' fits, in their order."""
    jobs, stacks = [], list(stack_problems([group.problem for group in groups]))
    for indices, problems in stacks:
        group = groups[indices[0]]
        components = VarianceComponents.from_builder(group.builder, group.settings.family.has_scale)
        first = jax.tree.map(lambda leaf: leaf[0], problems)
        task = Partial(_solve_group, problems, components)
        jobs.append(build_job(task, first, len(indices), first.layout.size + 8))
    designs = {
        index: _build_design_fits(groups[index], outputs, row)
        for (indices, _), outputs in zip(stacks, batch.run(jobs, **run_options), strict=True)
        for row, index in enumerate(indices)
    }
    return [designs[index] for index in range(len(groups))]


def _solve_group(problems: ArrayModel, components: VarianceComponents, index: Array) -> FitOutputs:
    return solve_problem(jax.tree.map(lambda leaf: leaf[index], problems), components)


def _build_design_fits(group: _Group, outputs: FitOutputs, row: int) -> DesignFits:
    solution, records = jax.tree.map(lambda values: values[row], outputs)
    trimmed = FitOutputs(resize(solution, ModelShape.from_model(group.problem.model)), records)
    stacked = jax.tree.map(lambda values: np.array(values[None]), trimmed)
    return DesignFits.from_outputs(
        group.builder, group.settings, np.array([group.position]), stacked
    )

"""Encode data as a `ModelFrame`, identically for a fit, its refits and its predictions."""

import copy
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxsmooth.core.model.spec import RandomInput, SmoothInput
from jaxsmooth.core.numerics.validation import check_choice
from jaxsmooth.core.random_effects.autoregression import SeriesInput
from jaxsmooth.data import levels
from jaxsmooth.data.columns import (
    WEIGHTS,
    Columns,
    Data,
    add_columns,
    drop_missing,
    get_column_names,
    read_columns,
)
from jaxsmooth.data.covariances import (
    Covariances,
    LevelCovariance,
    align_covariances,
    read_covariances,
)
from jaxsmooth.data.dtype_conversion import as_times
from jaxsmooth.data.model_frame import ModelFrame, ResponseSlot
from jaxsmooth.data.terms.coding import Coding, choose_coding
from jaxsmooth.data.terms.parametric import ParametricDesign, build_parametric_design
from jaxsmooth.data.terms.random_curves import build_curve_design
from jaxsmooth.data.variables import EncoderState, Factor, Variables
from jaxsmooth.formula.correlation import add_correlation
from jaxsmooth.formula.parser import CorrelationTerm, Formula, RandomTerm, SmoothTerm, parse_formula

Weights: TypeAlias = str | ArrayLike | pd.Series | None


@dataclass(frozen=True, eq=False)
class Encoder:
    """A formula with the state learned from data: levels, time dtypes and transform parameters."""

    formula: Formula
    is_binary: bool
    state: EncoderState = field(default_factory=EncoderState, repr=False)
    weights_name: str | None = None  # WEIGHTS if they were passed as an array
    fixed_coding: Coding | None = None  # None until data has been read
    random_codings: tuple[Coding, ...] = ()
    fixed_names: list[str] = field(default_factory=list)
    fixed_terms: dict[str, slice] = field(default_factory=dict)
    random_names: tuple[list[str], ...] = ()
    random_levels: tuple[pd.Index, ...] = ()
    series_levels: pd.Index | None = None  # of the last data that were fitted; not saved
    covariances: dict[str, LevelCovariance] = field(default_factory=dict, repr=False)
    dispersion_columns: tuple[str, ...] = ()  # those of the formula for log σ, which a fit keeps

    @classmethod
    def from_data(
        cls,
        text: str,
        data: Data,
        weights: Weights = None,
        *,
        response: str = "numeric",
        covariances: Covariances = None,
        correlation: str | None = None,
        dispersion_columns: tuple[str, ...] = (),
    ) -> tuple["Encoder", ModelFrame]:
        """Read `data` for a fit, without the rows that have a missing value or zero weight.

        With `response="binary"` the response may be a factor, whose second level counts as 1, or
        `cbind(successes, failures)`, which gives proportions with the trials as their weights.
        """
        check_choice("response", response, ("numeric", "binary"))
        formula = add_correlation(parse_formula(text), correlation)
        if formula.variables[formula.response].is_binomial_counts and response != "binary":
            raise ValueError(
                f"The response {formula.response} is counts of successes and failures, which needs "
                'jaxsmooth.fit(..., family="binomial"). Other models take one response column'
            )
        if formula.dot is not None:
            # A misspelled `. - name` would otherwise leave that column in the model.
            read_columns(data, formula.get_columns(set(formula.variables) - {formula.response}))
            weights_name = weights if isinstance(weights, str) else None
            reserved = (weights_name, WEIGHTS, _get_resampled_name(formula))
            available = (name for name in get_column_names(data) if name not in reserved)
            dot_columns = formula.get_dot_columns(available)
            formula = add_correlation(parse_formula(text, dot_columns), correlation)
        encoder = cls(
            formula,
            response == "binary",
            covariances=read_covariances(covariances, formula.randoms),
            dispersion_columns=dispersion_columns,
        )
        return encoder._encode_training_data(data, weights, EncoderState())

    def encode_for_refit(self, data: Data, weights: Weights = None) -> tuple["Encoder", ModelFrame]:
        """Read `data` for a refit. Only the levels of grouping factors are learned again."""
        if weights is None and not self.has_counts_response:
            if _has_column(data, WEIGHTS):
                weights = WEIGHTS
            elif (weights := self.weights_name) == WEIGHTS:
                raise ValueError(
                    "This model was fitted with an array of weights, which does not apply to other "
                    "data. Pass weights= to refit: an array, a column's name, or 1 for no weighting"
                )
        return self._encode_training_data(data, weights, copy.deepcopy(self.state))

    def encode(self, new: Data, random: bool = True) -> ModelFrame:
        """Read `new` for prediction. With `random=False` the frame has no random terms."""
        columns = read_columns(new, self.formula.get_predictor_columns(random=random))
        if not (masks := columns.find_missing()):
            return self._encode_complete(columns, random)
        missing = np.logical_or.reduce(list(masks.values()))
        if missing.all():
            frame = self._build_placeholder_row(columns, random)
        else:
            frame = self._encode_complete(columns.take(~missing), random)
        return frame.expand_missing_rows(columns, missing)

    @property
    def response_name(self) -> str:
        return self.formula.response

    @property
    def has_intercept(self) -> bool:
        return () in self.formula.fixed

    @property
    def by_levels(self) -> tuple[list[Any] | None, ...]:
        """For each smooth whose `by` variable is a factor, the levels that have a curve."""
        by_levels: list[list[Any] | None] = []
        for smooth in self.formula.smooths:
            known_levels = None if smooth.by is None else self.state.levels[smooth.by]
            is_difference = _is_difference_smooth(smooth, self.state)
            by_levels.append(None if known_levels is None else list(known_levels)[is_difference:])
        return tuple(by_levels)

    @property
    def has_counts_response(self) -> bool:
        return self.formula.variables[self.response_name].is_binomial_counts

    def restore_dtype(self, variable: str, numbers: ArrayLike) -> np.ndarray | pd.Index:
        """Convert values of `variable` to its column's dtype: seconds become times again."""
        return as_times(np.asarray(numbers, float), self.state.time_dtypes.get(variable))

    def _encode_training_data(
        self, data: Data, weights: Weights, state: EncoderState
    ) -> tuple["Encoder", ModelFrame]:
        formula = self.formula
        is_resampled = _has_column(data, _get_resampled_name(formula))
        has_counts = self.has_counts_response and not is_resampled
        if has_counts and weights is not None:
            raise ValueError(
                f"weights= cannot be combined with the response {formula.response}, whose trials "
                "are the weights. Multiply both counts by the weights instead"
            )
        if self.has_counts_response and is_resampled and weights is None:
            weights = WEIGHTS  # a resampled response is a proportion, and this column its trials
        name = weights if isinstance(weights, str) else None
        other_columns = formula.get_predictor_columns() + formula.get_series_columns()
        other_columns += self.dispersion_columns
        other_columns += [] if name is None else [name]
        if is_resampled:
            response_columns = [_get_resampled_name(formula)]
        else:
            response_columns = formula.get_columns([formula.response])
        columns = read_columns(data, response_columns + other_columns, None if name else weights)
        columns = drop_missing(columns)
        if has_counts:
            columns = _add_trials(formula, columns, state)
        weights_name, weight_values = None, None
        if weights is not None or has_counts:
            weights_name = name or WEIGHTS
            columns, weight_values = _drop_zero_weight_rows(columns, weights_name)

        variables = Variables(formula.variables, columns, state)
        if is_resampled:
            y = variables.read_column(response_columns[0])
        else:
            y = self.encode_response(variables)
        encoder = self._choose_codings(variables) if self.fixed_coding is None else self
        fixed, random_designs = encoder.build_designs(variables, random=True)
        groups = [_encode_groups(term, variables) for term in encoder.formula.randoms]
        randoms = tuple(
            RandomInput(group.codes, design.matrix)
            for group, design in zip(groups, random_designs, strict=True)
        )
        covariances, random_levels = align_covariances(
            self.covariances,
            encoder.formula.randoms,
            [group.levels for group in groups],
            randoms,
            weight_values,
        )
        series, series_levels = _encode_series(formula, variables)
        encoder = replace(
            encoder,
            state=state,
            series_levels=series_levels,
            weights_name=weights_name,
            fixed_names=fixed.names,
            fixed_terms=fixed.terms,
            random_names=tuple(design.names for design in random_designs),
            random_levels=random_levels,
            covariances=covariances,
        )
        return encoder, ModelFrame(
            columns,
            fixed.matrix,
            tuple(encode_smooth(smooth, variables) for smooth in formula.smooths),
            randoms,
            encode_offset(formula, variables),
            y=y,
            weights=weight_values,
            series=series,
            response_slot=encoder._build_response_slot(response_columns, other_columns),
        )

    def _choose_codings(self, variables: Variables) -> "Encoder":
        """Return this encoder with its codings set, and `||` terms split into one per column."""
        fixed_coding = choose_coding(self.formula.fixed, variables)
        randoms = [
            pair for term in self.formula.randoms for pair in _code_random_term(term, variables)
        ]
        return replace(
            self,
            formula=replace(self.formula, randoms=tuple(term for term, _ in randoms)),
            fixed_coding=fixed_coding,
            random_codings=tuple(coding for _, coding in randoms),
        )

    def build_designs(
        self, variables: Variables, random: bool
    ) -> tuple[ParametricDesign, list[ParametricDesign]]:
        """Build the fixed design and, if `random`, the design of each random term."""
        assert self.fixed_coding is not None
        fixed = build_parametric_design(self.fixed_coding, variables)
        if not random:
            return fixed, []
        designs = {
            coding: build_parametric_design(coding, variables)
            for coding in dict.fromkeys(self.random_codings)
        }
        random_designs = []
        for term, coding in zip(self.formula.randoms, self.random_codings, strict=True):
            design, i = designs[coding], term.column_index
            if term.curve is not None:
                design = build_curve_design(term.curve, variables)
            elif i is not None:
                design = ParametricDesign(design.matrix[:, i : i + 1], design.names[i : i + 1], {})
            random_designs.append(design)
        return fixed, random_designs

    def encode_response(self, variables: Variables) -> np.ndarray:
        label = self.response_name
        if self.has_counts_response:
            return variables.evaluate_counts(label)[:, 0] / variables.read_column(WEIGHTS)
        values = variables.evaluate_term(label) if self.is_binary else None
        if not isinstance(values, Factor):
            return variables.evaluate_numeric(label)
        if len(values.levels) != 2:
            raise ValueError(
                f"The response {label!r} must have two levels, but has {len(values.levels)}: "
                f"{values.levels[:10].tolist()}"
            )
        return values.codes.astype(np.float64)

    def _build_response_slot(
        self, response_columns: list[str], other_columns: list[str]
    ) -> ResponseSlot:
        label = self.response_name
        is_time = self.state.time_dtypes.get(label) is not None
        if response_columns == [label] and label not in other_columns and not is_time:
            return ResponseSlot(label, [], self.state.levels.get(label))
        unused = [name for name in response_columns if name not in other_columns]
        return ResponseSlot(_get_resampled_name(self.formula), unused, None)

    def _encode_complete(self, columns: Columns, random: bool) -> ModelFrame:
        formula = self.formula
        variables = Variables(formula.variables, columns, self.state)
        fixed, random_designs = self.build_designs(variables, random)
        randoms = []
        terms = zip(formula.randoms, self.random_levels, random_designs, strict=random)
        for term, known_levels, design in terms:
            codes, observed_levels = _encode_groups(term, variables)
            codes = levels.match_crossed_levels(known_levels, observed_levels).take(codes)
            randoms.append(RandomInput(codes, design.matrix))
        return ModelFrame(
            columns,
            fixed.matrix,
            tuple(encode_smooth(smooth, variables) for smooth in formula.smooths),
            tuple(randoms),
            encode_offset(formula, variables),
        )

    def _build_placeholder_row(self, columns: Columns, random: bool) -> ModelFrame:
        """Build a row of zeros, for data in which no row is complete."""
        zero, code = np.zeros(1), np.zeros(1, np.int32)
        smooths = tuple(
            SmoothInput(
                (zero,) * len(smooth.variables),
                zero if smooth.by is not None and known_levels is None else None,
                None if known_levels is None else code,
            )
            for smooth, known_levels in zip(self.formula.smooths, self.by_levels, strict=True)
        )
        randoms = tuple(
            RandomInput(code - 1, np.zeros((1, len(names)))) for names in self.random_names
        )
        fixed = np.zeros((1, len(self.fixed_names)))
        offset = zero if self.formula.offsets else None
        return ModelFrame(columns, fixed, smooths, randoms if random else (), offset)


def complete_response(text: str, data: Data, weights: Weights = None) -> tuple[str, Data]:
    """A formula with a response, "y" by default, and `data` with a placeholder if they lack it."""
    if isinstance(text, str) and text.lstrip().startswith("~"):
        text = f"y {text.lstrip()}"
    formula = parse_formula(text)
    response, name = formula.variables[formula.response], _get_resampled_name(formula)
    if _has_column(data, name) or all(_has_column(data, column) for column in response.columns):
        return text, data
    needs_trials = response.is_binomial_counts and weights is None
    return text, add_columns(data, dict.fromkeys([name, *[WEIGHTS] * needs_trials], 1.0))


def _get_resampled_name(formula: Formula) -> str:
    return f"resampled {formula.response}"


def _has_column(data: Data, name: str) -> bool:
    (normalized_name,) = get_column_names({name: ()})
    return normalized_name in get_column_names(data)


def _add_trials(formula: Formula, columns: Columns, state: EncoderState) -> Columns:
    """Add the row sums of a `cbind` response to `columns`, as the column `WEIGHTS`."""
    trials = Variables(formula.variables, columns, state).evaluate_counts(formula.response).sum(1)
    if not trials.any():
        raise ValueError(f"No rows are left: {formula.response} has zero trials in every row")
    return replace(columns, series=columns.series | {WEIGHTS: pd.Series(trials, columns.index)})


def _code_random_term(term: RandomTerm, variables: Variables) -> list[tuple[RandomTerm, Coding]]:
    """The term with its coding; for a `||` term with several columns, one pair for each column."""
    if term.uncorrelated_terms is None:
        return [(term, choose_coding(term.terms, variables))]
    joint_coding = choose_coding(term.uncorrelated_terms, variables)
    coding = tuple(entry for entry in joint_coding if entry[0] in term.terms)
    names = build_parametric_design(coding, variables).names
    if len(names) == 1:
        return [(term, coding)]
    return [
        (replace(term, label=f"0 + {name} | {term.group}", column_index=i), coding)
        for i, name in enumerate(names)
    ]


def _is_difference_smooth(smooth: SmoothTerm, state: EncoderState) -> bool:
    """As in mgcv, the first of several levels of an ordered `by` factor has no curve."""
    known_levels = state.levels[smooth.by] if smooth.by in state.ordered_factors else None
    return known_levels is not None and len(known_levels) > 1


def _drop_zero_weight_rows(columns: Columns, name: str) -> tuple[Columns, np.ndarray]:
    weights = Variables({}, columns, EncoderState()).read_column(name)
    if weights.min() > 0:
        return columns, weights
    if (is_negative := weights < 0).any():
        raise ValueError(
            f"Weights cannot be negative, but {name!r} is {weights[is_negative][0]} in "
            f"{columns.describe_row(is_negative)}"
        )
    if not (is_positive := weights > 0).any():
        raise ValueError(f"No rows are left: all the weights in {name!r} are zero")
    return columns.take(is_positive), weights[is_positive]


def _encode_groups(term: RandomTerm | CorrelationTerm, variables: Variables) -> Factor:
    factors = [variables.evaluate_factor(label) for label in term.factors]
    return Factor(*levels.cross_factors(factors))


def _encode_series(
    formula: Formula, variables: Variables
) -> tuple[SeriesInput | None, pd.Index | None]:
    """The rows' times and series, and the series' labels."""
    if (term := formula.correlation) is None:
        return None, None
    time = variables.evaluate_numeric(term.time)
    if not term.factors:
        return SeriesInput(time, np.zeros(len(time), np.int32)), None
    codes, labels = _encode_groups(term, variables)
    return SeriesInput(time, codes), labels


def encode_smooth(smooth: SmoothTerm, variables: Variables) -> SmoothInput:
    x = tuple(variables.evaluate_numeric(label) for label in smooth.variables)
    if smooth.by is None:
        return SmoothInput(x, None, None)
    if isinstance(by := variables.evaluate_term(smooth.by), Factor):
        is_difference = _is_difference_smooth(smooth, variables.state)
        return SmoothInput(x, None, by.codes - 1 if is_difference else by.codes)
    return SmoothInput(x, variables.evaluate_numeric(smooth.by), None)


def encode_offset(formula: Formula, variables: Variables) -> np.ndarray | None:
    offsets = [variables.evaluate_numeric(label) for label in formula.offsets]
    return sum(offsets[1:], offsets[0]) if offsets else None

"""The values of a formula's variables on one data set."""

import ast
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxsmooth.core.numerics.namespaces import get_namespace
from jaxsmooth.data import levels, transforms
from jaxsmooth.data.columns import Columns
from jaxsmooth.data.dtype_conversion import (
    TimeDtype,
    as_numbers,
    check_labels,
    describe_time_dtype,
    is_numeric_or_time,
)
from jaxsmooth.data.label_matching import format_truncated_list
from jaxsmooth.formula import expressions
from jaxsmooth.formula.expressions import Expression


class Factor(NamedTuple):
    codes: np.ndarray
    levels: pd.Index


@dataclass
class EncoderState:
    """The state learned from the training data and applied to all later data."""

    time_dtypes: dict[str, TimeDtype] = field(default_factory=dict)  # by column
    levels: dict[str, pd.Index | None] = field(default_factory=dict)  # by variable; None: numeric
    transforms: dict[str, dict[str, Any]] = field(default_factory=dict)  # state, by call
    ordered_factors: list[str] = field(default_factory=list)


class Variables:
    """Evaluates variables on complete rows, adding missing entries to `state`."""

    def __init__(
        self, defined: dict[str, Expression], columns: Columns, state: EncoderState
    ) -> None:
        self.expressions = defined
        self.columns = columns
        self.state = state
        self.n = len(columns.index)
        self._term_cache: dict[str, np.ndarray | Factor] = {}

    def evaluate_numeric(self, label: str) -> np.ndarray:
        """A variable that must be a numeric vector."""
        if self.expressions[label].factor is not None:
            raise ValueError(f"{label} is a factor, but is used where numbers are needed")
        return self._evaluate_vector(label)

    def evaluate_factor(self, label: str) -> Factor:
        """A variable of any type as a factor, with the levels that occur in these rows."""
        tree = self.expressions[label].tree
        if isinstance(tree, ast.Name):
            name = expressions.get_column_name(tree)
            values = self.columns.series[name]
            if values.dtype.kind == "f":
                self._check_finite(f"Column {name!r}", values.to_numpy(np.float64))
        else:
            values = pd.Series(self._evaluate_vector(label), copy=False)
            if isinstance(tree, ast.Compare):
                values = values.astype(bool)
        return Factor(*levels.factorize(label, values))

    def evaluate_term(self, label: str) -> np.ndarray | Factor:
        """A factor with the training levels, or else numbers: (n,), or (n, degree) for poly."""
        if label not in self._term_cache:
            self._term_cache[label] = self._evaluate_uncached_term(label)
        return self._term_cache[label]

    def is_boolean(self, label: str) -> bool:
        """Whether a numeric variable is a boolean column, a comparison or a logical operation."""
        tree = self.expressions[label].tree
        while isinstance(tree, ast.Call) and expressions.get_function_name(tree) == "I":
            tree = tree.args[0]
        match tree:
            case ast.Name():
                values = self.columns.series[expressions.get_column_name(tree)]
                return pd.api.types.infer_dtype(values) == "boolean"
            case ast.UnaryOp(ast.Invert()) | ast.BinOp(op=ast.BitAnd() | ast.BitOr()):
                return True
        return isinstance(tree, ast.Compare)

    def evaluate_counts(self, label: str) -> np.ndarray:
        """The successes and failures of a `cbind` response, (n, 2)."""
        counts = self._evaluate_checked(label)
        if (is_negative := counts.min(axis=1) < 0).any():
            raise ValueError(
                f"{label} has the negative count {counts[is_negative][0].min()} in "
                f"{self.columns.describe_row(is_negative)}"
            )
        return counts

    def _evaluate_uncached_term(self, label: str) -> np.ndarray | Factor:
        if label not in self.state.levels:
            if self._is_numeric(label):
                self.state.levels[label] = None
            else:
                factor = self.evaluate_factor(label)
                self.state.levels[label] = self._choose_levels(label, factor.levels)
                if self._is_ordered(label):
                    self.state.ordered_factors.append(label)
                return self._recode(label, factor)
        if self.state.levels[label] is None:
            return self._evaluate_checked(label)
        return self._recode(label, self.evaluate_factor(label))

    def read_column(self, name: str) -> np.ndarray:
        """A column as finite numbers, of the kind that the model was fitted to."""
        numbers, time_dtype = as_numbers(name, self.columns.series[name])
        expected = describe_time_dtype(self.state.time_dtypes.setdefault(name, time_dtype))
        if describe_time_dtype(time_dtype) != expected:
            raise ValueError(
                f"Column {name!r} holds {describe_time_dtype(time_dtype)}, but the model was "
                f"fitted to {expected}. Convert it to match"
            )
        self._check_finite(f"Column {name!r}", numbers)
        return numbers

    def _is_numeric(self, label: str) -> bool:
        expression = self.expressions[label]
        if expression.factor is not None:
            return False
        is_column = isinstance(expression.tree, ast.Name)
        return not is_column or is_numeric_or_time(self.columns.series[label])

    def _is_ordered(self, label: str) -> bool:
        tree = self.expressions[label].tree
        if not isinstance(tree, ast.Name):
            return False
        dtype = self.columns.series[expressions.get_column_name(tree)].dtype
        return isinstance(dtype, pd.CategoricalDtype) and bool(dtype.ordered)

    def _choose_levels(self, label: str, observed_levels: pd.Index) -> pd.Index:
        options = self.expressions[label].factor
        if options is None:
            if not isinstance(self.columns.series[label].dtype, pd.CategoricalDtype):
                check_labels(label, observed_levels)
        elif options.levels is not None:
            order = levels.match_levels(observed_levels, pd.Index(options.levels, name=label))
            return observed_levels[order[order >= 0]]
        return observed_levels

    def _recode(self, label: str, factor: Factor) -> Factor:
        known_levels = self.state.levels[label]
        assert known_levels is not None
        if known_levels is factor.levels:
            return factor
        codes = levels.match_levels(known_levels, factor.levels)[factor.codes]
        if (is_unseen := codes < 0).any():
            value = factor.levels[factor.codes[is_unseen][:1]].tolist()[0]
            listing = format_truncated_list(known_levels.tolist(), 10)
            raise ValueError(
                f"{label!r} has the unseen level {value!r} in "
                f"{self.columns.describe_row(is_unseen)}; the model's levels are {listing}"
            )
        return Factor(codes, known_levels)

    def _evaluate_vector(self, label: str) -> np.ndarray:
        values = self._evaluate_checked(label)
        if values.ndim != 1:
            raise ValueError(f"{label} has several columns, but is used where one is needed")
        return values

    def _evaluate_checked(self, label: str) -> np.ndarray:
        tree = self.expressions[label].tree
        if isinstance(tree, ast.Name):
            return self.read_column(expressions.get_column_name(tree))
        with np.errstate(all="ignore"):
            values = self._evaluate(tree)
        self._check_finite(label, values)
        return values

    def _check_finite(self, description: str, values: np.ndarray) -> None:
        is_finite = np.isfinite(values)
        if not is_finite.all():
            row = self.columns.describe_row(~is_finite.reshape(self.n, -1).all(axis=1))
            value = values[~is_finite][0]
            cause = "undefined (NaN)" if np.isnan(value) else f"infinite ({value})"
            raise ValueError(f"{description} is {cause} in {row}. Correct or remove such rows")

    def _evaluate(self, node: ast.expr) -> np.ndarray:
        """All arithmetic is in float64, so a large power overflows instead of hanging."""
        match node:
            case ast.Name(name) if name in expressions.CONSTANTS:
                return np.asarray(expressions.CONSTANTS[name])
            case ast.Name():
                return self.read_column(expressions.get_column_name(node))
            case ast.Constant(value):
                return np.asarray(value, np.float64)
            case ast.Compare(ast.Name() as left, [comparison], [ast.Constant(str() as text)]):
                is_equal = self._compare_text(expressions.get_column_name(left), text)
                return is_equal if isinstance(comparison, ast.Eq) else 1 - is_equal
            case ast.UnaryOp(op, operand):
                function_name, operands = expressions.OPERATORS[type(op)], [operand]
            case ast.BinOp(first, op, second) | ast.Compare(first, [op], [second]):
                function_name, operands = expressions.OPERATORS[type(op)], [first, second]
            case ast.Call(_, operands):
                function_name = str(expressions.get_function_name(node))
                if function_name in expressions.STATEFUL:
                    return self._evaluate_transform(function_name, node)
        arguments = [self._evaluate(operand) for operand in operands]
        xp = get_namespace(arguments)
        if function_name == "cbind":
            return xp.column_stack([xp.broadcast_to(count, self.n) for count in arguments])
        values = arguments[0] if function_name == "I" else getattr(xp, function_name)(*arguments)
        return xp.asarray(values, np.float64)

    def _compare_text(self, name: str, text: str) -> np.ndarray:
        values = self.columns.series[name]
        if is_numeric_or_time(values):
            raise ValueError(f"Column {name!r} is not text, so it cannot be compared with {text!r}")
        return (values == text).to_numpy(np.float64)

    def _evaluate_transform(self, name: str, call: ast.Call) -> np.ndarray:
        text, options = ast.unparse(call), expressions.read_transform_options(call)
        values = self._evaluate(call.args[0])
        values = get_namespace(values).broadcast_to(values, self.n)
        self._check_finite(ast.unparse(call.args[0]), values)
        if text not in self.state.transforms:
            min_count = options.get("degree", 1) + 1
            if name != "center" and len(pd.unique(values)) < min_count:
                raise ValueError(f"{text} needs at least {min_count} distinct values")
            self.state.transforms[text] = transforms.fit_transform_state(
                name, values, options, text
            )
        return transforms.apply_transform(name, values, options, self.state.transforms[text])

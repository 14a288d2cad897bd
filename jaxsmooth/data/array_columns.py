"""Encode columns that are arrays, and may be traced, with the state that an `Encoder` has learned.

A factor's column holds integer codes into its levels. Traced values cannot raise an error, so the
rows with an impossible value are marked instead.
"""

import ast
import itertools
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from jaxsmooth.core.model.spec import ModelColumns, RandomInput
from jaxsmooth.core.numerics.namespaces import get_namespace
from jaxsmooth.core.numerics.pytrees import AnyArray
from jaxsmooth.core.random_effects.autoregression import SeriesInput
from jaxsmooth.data import levels
from jaxsmooth.data.columns import WEIGHTS, align_column
from jaxsmooth.data.dtype_conversion import as_numbers, is_numeric_or_time
from jaxsmooth.data.encoder import Encoder, encode_offset, encode_smooth
from jaxsmooth.data.model_frame import ModelFrame
from jaxsmooth.data.variables import Factor, Variables
from jaxsmooth.formula import expressions

ArrayColumns: TypeAlias = Mapping[str, Any] | pd.DataFrame
Arrays = dict[str, AnyArray]  # by column name, each of shape (n,) or ()


class Predictors(NamedTuple):
    """An invalid row holds finite placeholders. The group code −1 is a valid, unseen level."""

    columns: ModelColumns
    is_valid: AnyArray


@dataclass(frozen=True, eq=False)
class ArrayEncoder:
    """A column that is left out is that of `frame`."""

    encoder: Encoder
    frame: ModelFrame

    @cached_property
    def levels(self) -> dict[str, pd.Index]:
        """The levels of each column that the formula uses as a factor."""
        formula, series = self.encoder.formula, self.frame.columns.series
        factors = [item for item in self.encoder.state.levels.items() if item[1] is not None]
        for term, known in zip(formula.randoms, self.encoder.random_levels, strict=True):
            factors += zip(term.factors, _get_margins(known), strict=True)
        by_column: dict[str, pd.Index] = {}
        for label, known in factors:
            if isinstance(formula.variables[label].tree, ast.Name):
                by_column.setdefault(formula.variables[label].columns[0], known)
        for name, values in series.items():
            if name not in by_column and not is_numeric_or_time(values):
                by_column[name] = levels.factorize(name, values)[1]
        return by_column

    @cached_property
    def names(self) -> list[str]:
        """The names of the columns that the model can read."""
        formula = self.encoder.formula
        response = [formula.response, *formula.get_columns([formula.response])]
        others = [
            *formula.get_predictor_columns(),
            *formula.get_series_columns(),
            self.weights_name,
        ]
        return list(dict.fromkeys(response + others))

    @property
    def weights_name(self) -> str:
        return self.encoder.weights_name or WEIGHTS

    def read_arrays(self, columns: ArrayColumns | None, used: Collection[str]) -> Arrays:
        """Check the names, shapes and types of a caller's columns. Labels become codes.

        An unknown name is ignored only if it cannot be a misspelling of one that is `used`.
        """
        if columns is None:
            return {}
        if not isinstance(columns, Mapping | pd.DataFrame):
            raise TypeError(
                f"columns must be a dict of arrays, such as {{{self.names[0]!r}: values}}; "
                f"got {type(columns).__name__}"
            )
        unknown = [name for name in columns if name not in self.names]
        if unknown and set(self.names).intersection(used).difference(columns, [WEIGHTS]):
            raise ValueError(f"The model has no column {unknown[0]!r}; it reads {self.names}")
        names = [name for name in columns if name not in unknown]
        arrays = {name: self._read_array(name, columns[name]) for name in names}
        self.count_rows(arrays)
        return arrays

    def count_rows(self, arrays: Arrays) -> int:
        lengths = {name: len(values) for name, values in arrays.items() if values.ndim}
        if len(set(lengths.values())) > 1 or 0 in lengths.values():
            raise ValueError(f"The columns must have one positive length; got {lengths}")
        return next(iter(lengths.values()), self.frame.n)

    def encode_predictors(self, arrays: Arrays, random: bool = True) -> Predictors:
        """With `random=False` the result has no random terms."""
        formula, frame = self.encoder.formula, self.frame
        variables = self._build_variables(arrays, formula.get_predictor_columns(random=random))
        fixed, random_designs = self.encoder.build_designs(variables, random)
        randoms = []
        for i, design in enumerate(random_designs):
            factors, codes = formula.randoms[i].factors, frame.randoms[i].codes
            if variables.is_replaced(*factors):
                codes = variables.encode_groups(factors, self.encoder.random_levels[i])
            randoms.append(RandomInput(codes, design.matrix))
        smooths = tuple(encode_smooth(smooth, variables) for smooth in formula.smooths)
        offset = encode_offset(formula, variables)
        columns = ModelColumns(fixed.matrix, smooths, tuple(randoms), offset)
        return Predictors(jax.tree.map(_replace_nonfinite, columns), variables.is_valid)

    def encode_series(self, arrays: Arrays) -> SeriesInput | None:
        """The times and the series of a model with AR(1) errors."""
        formula = self.encoder.formula
        if (term := formula.correlation) is None or self.frame.series is None:
            return None
        variables = self._build_variables(arrays, formula.get_series_columns())
        time, codes = variables.evaluate_numeric(term.time), self.frame.series.codes
        if not term.factors:
            return SeriesInput(time, np.zeros(variables.n, np.int32))
        if variables.is_replaced(*term.factors):
            original = self.frame.columns.series
            keys = [
                jnp.broadcast_to(arrays[name], variables.n)
                if name in arrays
                else levels.factorize(name, original[name])[0]
                for name in formula.get_columns(term.factors)
            ]
            codes = jnp.unique(
                jnp.column_stack(keys), axis=0, return_inverse=True, size=variables.n
            )[1]
        return SeriesInput(time, codes.ravel())

    def encode_response(self, arrays: Arrays) -> AnyArray:
        """The response on the model's scale. A binomial's counts give proportions."""
        label = self.encoder.response_name
        if label in arrays:
            values = 1.0 * arrays[label]
            return get_namespace(values).broadcast_to(values, self.count_rows(arrays))
        variables = self._build_variables(arrays, self.encoder.formula.get_columns([label]))
        if not variables.is_replaced(label):
            return self.frame.y
        if not self.encoder.has_counts_response:
            return 1.0 * self.encoder.encode_response(variables)
        successes, failures = variables.evaluate_counts(label).T
        xp, trials = get_namespace(successes), successes + failures
        return successes / xp.where(trials == 0, 1, trials)

    def encode_weights(self, arrays: Arrays) -> AnyArray | None:
        """The weights or numbers of trials; None if they are the original data's."""
        encoder, label = self.encoder, self.encoder.response_name
        names = encoder.formula.get_columns([label]) if encoder.has_counts_response else []
        if self.weights_name not in arrays and any(name in arrays for name in names):
            return self._build_variables(arrays, names).evaluate_counts(label).sum(axis=1)
        is_original = self.frame.weights is None or self.count_rows(arrays) == self.frame.n
        if self.weights_name not in arrays and is_original:
            return None
        return self._build_variables(arrays, [self.weights_name]).read_column(self.weights_name)

    def _build_variables(self, arrays: Arrays, required: list[str]) -> "_ArrayVariables":
        n = self.count_rows(arrays)
        for name in (name for name in required if name not in arrays):
            if name not in self.frame.columns.series:
                raise ValueError(f"columns needs {name!r}, which the original data did not have")
            if n != self.frame.n:
                raise ValueError(
                    f"columns has {n} rows and the original data have {self.frame.n}, so "
                    f"{name!r} cannot be left out"
                )
        return _ArrayVariables(self, arrays, n)

    def _read_array(self, name: str, values: Any) -> AnyArray:
        if isinstance(values, list | tuple) and get_namespace(values) is not np:
            values = get_namespace(values).asarray(values)
        if np.ndim(values) > 1:
            raise ValueError(
                f"{name!r} must be a vector with one value per row; got shape {np.shape(values)}. "
                "Use jax.vmap for a batch"
            )
        is_factor = name in self.levels and name != self.encoder.response_name
        if not isinstance(values, jax.Array):
            return self._read_concrete(name, values, is_factor)
        if not is_factor:
            return values.astype(float)
        if values.dtype.kind not in "iub":
            raise TypeError(_describe_codes(name, self.levels[name], f"dtype {values.dtype}"))
        if not isinstance(values, jax.core.Tracer):
            return self._read_concrete(name, np.asarray(values), is_factor)
        return values.astype(np.int32)

    def _read_concrete(self, name: str, values: Any, is_factor: bool) -> np.ndarray:
        if not isinstance(values, pd.Series):
            series = align_column(name, values, pd.RangeIndex(np.size(values)))
        else:
            series = values
        is_present = series.notna().to_numpy()
        numbers, series = np.full(len(series), np.nan), series[is_present]
        if name in self.levels and not (is_numeric_or_time(series) and series.dtype.kind != "M"):
            codes, observed = levels.factorize(name, series)
            numbers[is_present] = levels.match_levels(self.levels[name], observed)[codes]
        else:
            numbers[is_present] = as_numbers(name, series)[0]
        if is_factor:
            is_code = np.isin(numbers, np.arange(-1, len(self.levels[name]))) | ~is_present
            if not is_code.all():
                value = f"{numbers[~is_code][0]:g}"
                raise ValueError(_describe_codes(name, self.levels[name], value))
            numbers = np.where(is_present, numbers, -2).astype(np.int32)
        return numbers.reshape(np.shape(values))


class _ArrayVariables(Variables):
    """`is_valid` collects the rows whose evaluated variables are all possible."""

    def __init__(self, source: ArrayEncoder, arrays: Arrays, n: int) -> None:
        super().__init__(
            source.encoder.formula.variables, source.frame.columns, source.encoder.state
        )
        self.n, self.is_valid, self._levels = n, np.ones(n, bool), source.levels
        self._arrays = {
            name: get_namespace(values).broadcast_to(values, n) for name, values in arrays.items()
        }

    def is_replaced(self, *labels: str) -> bool:
        names = itertools.chain(*(self.expressions[label].columns for label in labels))
        return any(name in self._arrays for name in names)

    def read_column(self, name: str) -> AnyArray:
        if name not in self._arrays:
            return super().read_column(name)
        if name in self._levels:
            return self._look_up(name, as_numbers(name, self._levels[name].to_series())[0])
        self._check_finite(name, self._arrays[name])
        return self._arrays[name]

    def evaluate_counts(self, label: str) -> AnyArray:
        return self._evaluate_checked(label)

    def encode_groups(self, labels: tuple[str, ...], known: pd.Index) -> AnyArray:
        """Codes into the levels of an interaction of `labels`; −1 for an unseen combination."""
        margins = _get_margins(known)
        codes = [self._encode_codes(*pair) for pair in zip(labels, margins, strict=True)]
        if len(codes) == 1:
            return codes[0]
        xp, keys, known_keys = get_namespace(codes), np.zeros((), np.int64), np.zeros((), np.int64)
        for margin, margin_codes, known_codes in zip(margins, codes, known.codes, strict=True):
            keys = keys * (len(margin) + 1) + margin_codes + 1
            known_keys = known_keys * (len(margin) + 1) + known_codes + 1
        return _find_indices(known_keys, xp.asarray(keys))

    def _evaluate_uncached_term(self, label: str) -> AnyArray | Factor:
        known = self.state.levels.get(label)
        if known is None:
            return self._evaluate_checked(label)
        codes = self._encode_codes(label, known)
        self.is_valid = self.is_valid & (codes >= 0)
        return Factor(codes.clip(0), known)

    def _encode_codes(self, label: str, known: pd.Index) -> AnyArray:
        """The codes of a variable into the levels `known`; −1 for an unseen level."""
        if not self.is_replaced(label):
            codes, observed = self.evaluate_factor(label)
            return levels.match_levels(known, observed)[codes]
        if not isinstance(tree := self.expressions[label].tree, ast.Name):
            return _find_indices(known.to_numpy(float), self._evaluate_vector(label))
        name = expressions.get_column_name(tree)
        return self._look_up(name, levels.match_levels(known, self._levels[name]), unseen=-1)

    def _look_up(self, name: str, table: np.ndarray, unseen: int | None = None) -> AnyArray:
        """`table` at the codes of a column. The code −1 is valid if it has the value `unseen`."""
        codes = self._arrays[name]
        xp, min_code = get_namespace(codes), 0 if unseen is None else -1
        self.is_valid = self.is_valid & (codes >= min_code) & (codes < len(table))
        values = xp.take(table, codes, mode="clip")
        return values if unseen is None else xp.where(codes < 0, unseen, values)

    def _compare_text(self, name: str, text: str) -> AnyArray:
        if name not in self._arrays:
            return super()._compare_text(name, text)
        return self._look_up(name, np.asarray(self._levels[name] == text, float))

    def _evaluate_transform(self, name: str, call: ast.Call) -> AnyArray:
        if (text := ast.unparse(call)) not in self.state.transforms:
            raise ValueError(
                f"{text} needs the original data's values, and they had none. Pass the transformed "
                "response under the name spec.response"
            )
        return super()._evaluate_transform(name, call)

    def _check_finite(self, description: str, values: AnyArray) -> None:
        is_finite = get_namespace(values).isfinite(values)
        self.is_valid = self.is_valid & (is_finite if values.ndim < 2 else is_finite.all(axis=1))


def _get_margins(known: pd.Index) -> list[pd.Index]:
    return list(known.levels) if isinstance(known, pd.MultiIndex) else [known]


def _find_indices(known: np.ndarray, values: AnyArray) -> AnyArray:
    """The index in `known` of each of `values`, or −1."""
    xp, order = get_namespace(values), np.argsort(known).astype(np.int32)
    indices = xp.take(order, xp.searchsorted(known[order], values), mode="clip")
    return xp.where(xp.take(known, indices) == values, indices, -1)


def _replace_nonfinite(values: AnyArray) -> AnyArray:
    xp = get_namespace(values)
    return xp.where(xp.isfinite(values), values, 0)


def _describe_codes(name: str, known: pd.Index, actual: str) -> str:
    return (
        f"{name!r} is a factor, so it takes integer codes from 0 to {len(known) - 1} into "
        f"spec.levels[{name!r}]; got {actual}"
    )

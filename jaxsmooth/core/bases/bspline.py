"""The shared implementation of bases that are spaces of B-splines of one variable."""

import operator
from abc import abstractmethod
from dataclasses import dataclass, field
from functools import cached_property, reduce
from math import comb
from typing import ClassVar, Self

import numpy as np

from jaxsmooth.core.bases.base import Basis, BasisOptions
from jaxsmooth.core.design.blocks import SplineBlock
from jaxsmooth.core.numerics.pytrees import AnyArray

MAX_DEGREE = 5
MAX_DEFAULT_KNOTS = 35
DEFAULT_MARGIN_K = 5
# The largest gap in x, relative to the rest of its range, that cross-products resolve.
MAX_GAP, MAX_POLYNOMIAL_GAP = 1e10, 1e5


@dataclass(frozen=True, eq=False)
class BSplineBasis(Basis):
    """B-splines of `degree`, under linear boundary constraints. `knots` is mgcv's full vector."""

    degree: int = field(metadata={"static": True})
    knots: AnyArray

    default_degree: ClassVar[int] = 3
    is_periodic: ClassVar[bool] = False

    @classmethod
    @abstractmethod
    def _get_min_k(cls, degree: int) -> int: ...

    @classmethod
    def _get_min_knot_count(cls, degree: int) -> int:
        return cls._get_min_k(degree)

    @property
    @abstractmethod
    def _knot_sequence(self) -> AnyArray:
        """The B-splines' knots, which extend `degree` knots past each end."""

    @classmethod
    def check_options(cls, options: BasisOptions) -> None:
        cls.resolve_degree(options.degree, f"{options.label}: ")
        if options.n_knots is not None:
            raise ValueError(
                f"{options.label}: n_knots needs bs='trunc'; set the size of bs={cls.name!r} with k"
            )

    @classmethod
    def get_requested_size(cls, options: BasisOptions) -> int:
        return cls._get_requested_k(options) or len(options.knots or ())

    @classmethod
    def from_data(cls, options: BasisOptions, x: np.ndarray, min_default_k: int) -> Self:
        degree, distinct = cls.resolve_degree(options.degree), np.unique(x)
        is_polynomial = options.is_margin or cls._has_polynomial_null_space(degree)
        _check_values(options, distinct, MAX_POLYNOMIAL_GAP if is_polynomial else MAX_GAP)
        return cls._from_distinct_values(options, degree, distinct, min_default_k)

    @classmethod
    def from_knots(cls, knots: AnyArray, degree: int | None, x: AnyArray) -> Self:
        degree = cls.resolve_degree(degree)
        cls._check_knot_count(knots, degree)
        return cls(degree, knots)

    @classmethod
    def _from_distinct_values(
        cls, options: BasisOptions, degree: int, distinct: np.ndarray, min_default_k: int
    ) -> Self:
        label, k = options.label, cls._get_requested_k(options)
        if options.knots is not None:
            knots = np.array(options.knots, float)
            cls._check_knot_count(knots, degree)
            if (np.diff(knots) <= 0).any():
                raise ValueError(f"{label}: knots must be distinct in float64; got {options.knots}")
            basis = cls(degree, cls._complete_knots(knots, distinct))
            if k not in (None, implied_k := basis.size + cls.is_periodic):
                raise ValueError(f"{label}: these knots mean k={implied_k}, not k={k}")
            return basis

        min_k = cls._get_min_k(degree)
        if k is None and options.is_margin:
            k = max(min(DEFAULT_MARGIN_K, len(distinct)), min_k)
        elif k is None:
            knot_count = max(min(len(distinct) // 4, MAX_DEFAULT_KNOTS), 2)
            lower_bound = min(min_default_k, len(distinct))
            k = max(min(cls._get_default_k(degree, knot_count, lower_bound), len(distinct)), min_k)
        if k < min_k:
            raise ValueError(f'{label}: k={k} is too small; bs="{cls.name}" needs at least {min_k}')
        if k > len(distinct):
            raise ValueError(
                f"{label} has k={k}, but {options.variable!r} has only {len(distinct)} distinct "
                "values. Lower k, or use a linear or factor term."
            )
        return cls(degree, cls._compute_knots(degree, k, distinct))

    @classmethod
    def resolve_degree(cls, degree: int | None, error_prefix: str = "") -> int:
        if degree is None:
            return cls.default_degree
        if degree not in range(1, MAX_DEGREE + 1):
            raise ValueError(
                f"{error_prefix}degree must be an integer from 1 to {MAX_DEGREE}; got {degree!r}"
            )
        return int(degree)

    @classmethod
    def _check_knot_count(cls, knots: AnyArray, degree: int) -> None:
        min_count = cls._get_min_knot_count(degree)
        if knots.ndim != 1 or len(knots) < min_count:
            raise ValueError(
                f'bs="{cls.name}" needs a vector of at least {min_count} knots; '
                f"got shape {knots.shape}"
            )

    @classmethod
    def _get_requested_k(cls, options: BasisOptions) -> int | None:
        return options.k

    @classmethod
    def _get_default_k(cls, degree: int, interior_knot_count: int, lower_bound: int) -> int:
        return max(interior_knot_count + 2, lower_bound)

    @classmethod
    def _has_polynomial_null_space(cls, degree: int) -> bool:
        """Whether `null_space` contains powers of x above the first."""
        return False

    @classmethod
    def _compute_knots(cls, degree: int, k: int, distinct: np.ndarray) -> np.ndarray:
        """The default knots, from the sorted `distinct` values of x."""
        return interpolate_quantiles(distinct, np.linspace(0, 1, k))

    @classmethod
    def _complete_knots(cls, knots: np.ndarray, distinct: np.ndarray) -> np.ndarray:
        """The field `knots`, from the option `knots`."""
        return knots

    def build_block(self, x: AnyArray, deriv: int = 0) -> SplineBlock:
        return SplineBlock(x, self._breaks, self.degree, self.is_periodic, deriv)

    @cached_property
    def local_coefficients(self) -> AnyArray:
        """The first cell and the last extrapolate the functions linearly."""
        powers, last = np.arange(self.degree + 1)[:, None], self._bernstein_coefficients[-1]
        end_gradient = (self.degree * last[-1] - last[-2]) / self._length_powers[-1, 1]
        below = (powers < 2) * self._taylor_coefficients[:1]
        above = (powers == 0) * last[-1] + (powers == 1) * end_gradient
        inner = self._bernstein_coefficients / self._length_powers[:, -1:]
        return self.knots.__array_namespace__().concatenate([below, inner, above[None]])

    @property
    def size(self) -> int:
        return self._boundary_constraint_matrix.shape[1]

    @property
    def interior(self) -> slice:
        return slice((self.nullity + 1) // 2, self.size - self.nullity // 2)

    def build_derivative_coefficients(self, order: int) -> np.ndarray:
        """A spline is monotone or convex if its control polygon is."""
        if self.is_periodic:
            return super().build_derivative_coefficients(order)
        first = (self._bspline_count - self.size) // 2
        abscissae = self._compute_monomial_coefficients()[first : first + self.size, 1:2]
        slopes = np.diff(np.eye(self.size), axis=0) / np.diff(abscissae, axis=0)
        return np.diff(slopes, order - 1, axis=0)

    def compute_column_scales(self, means: AnyArray) -> AnyArray:
        """About 1, but smaller for B-splines across a gap, with little data and little penalty."""
        xp, (root,) = means.__array_namespace__(), self.penalty_roots
        roughness = xp.linalg.norm(root, axis=0)
        geometric_mean = xp.exp(xp.mean(xp.log(roughness)))
        return xp.minimum(xp.abs(means) * self.size + roughness / geometric_mean, 1)

    @property
    def _bspline_count(self) -> int:
        return len(self._knot_sequence) - self.degree - 1

    @cached_property
    def _boundary_constraint_matrix(self) -> np.ndarray:
        """The matrix that maps the free coefficients to those of the B-splines."""
        return np.eye(self._bspline_count)

    @property
    def _breaks(self) -> AnyArray:
        return self._knot_sequence[self.degree : -self.degree]

    @cached_property
    def _bernstein_coefficients(self) -> AnyArray:
        """Each basis function's coefficients of uʲ(1 − u)ᵈ⁻ʲ: (intervals, d + 1, size).

        u runs from 0 to 1 over an interval. This is the Cox-de Boor recursion, on polynomials.
        """
        sequence, degree = self._knot_sequence, self.degree
        interval = np.arange(degree, self._bspline_count)[:, None, None]
        left, right = sequence[interval], sequence[interval + 1]
        polynomials = sequence.__array_namespace__().ones_like(left)
        for order in range(1, degree + 1):
            first = interval + np.arange(1 - order, 1)
            start, end = sequence[first], sequence[first + order]
            scaled = polynomials / (end - start)
            at_left, at_right = _pad_axis(scaled, 1), _pad_axis(scaled, 1, before=True)
            rising = (left - start) * at_left + (right - start) * at_right
            falling = (end - left) * at_left + (end - right) * at_right
            polynomials = _pad_axis(rising, 2, before=True) + _pad_axis(falling, 2)
        constraints = self._boundary_constraint_matrix
        summands = (
            polynomials[:, :, j, None] * constraints[j : j + len(interval), None]
            for j in range(degree + 1)
        )
        return reduce(operator.add, summands)

    @cached_property
    def _length_powers(self) -> AnyArray:
        """The powers of each interval's length: (intervals, d + 1, 1)."""
        xp = self.knots.__array_namespace__()
        length = xp.diff(self._breaks)[:, None]
        return xp.stack([length**power for power in range(self.degree + 1)], axis=1)

    @cached_property
    def _taylor_coefficients(self) -> AnyArray:
        """Each basis function's Taylor series at each left break: (intervals, d + 1, size)."""
        powers = range(self.degree + 1)
        expansion = [
            [(j <= i) * (-1) ** (i + j) * comb(self.degree - j, abs(i - j)) for j in powers]
            for i in powers
        ]
        return np.array(expansion, float) @ self._bernstein_coefficients / self._length_powers

    def _compute_monomial_coefficients(self) -> AnyArray:
        """The B-spline coefficients of 1, z, …, zᵈ, where z maps the knots' range to [−1, 1].

        By Marsden's identity they are the normalized elementary symmetric functions of the knots.
        """
        knots, count = self.knots, self._bspline_count
        scaled = (self._knot_sequence - knots[0]) / (knots[-1] - knots[0]) * 2 - 1
        symmetric = knots.__array_namespace__().ones((count, 1))
        for j in range(1, self.degree + 1):
            times_knot = symmetric * scaled[j : j + count, None]
            symmetric = _pad_axis(symmetric, 1) + _pad_axis(times_knot, 1, before=True)
        return symmetric / np.array([comb(self.degree, r) for r in range(self.degree + 1)])


class CubicSplineBasis(BSplineBasis):
    """Cubic splines with the penalty ∫f″², whose reported coefficients are values at the knots."""

    @classmethod
    def resolve_degree(cls, degree: int | None, error_prefix: str = "") -> int:
        if degree not in (None, 3):
            raise ValueError(
                f"{error_prefix}bs={cls.name!r} is cubic; got degree={degree!r}. Another degree "
                "needs bs='ps' or bs='trunc'"
            )
        return 3

    @cached_property
    def penalty_roots(self) -> tuple[AnyArray, ...]:
        # f″ is linear on an interval of length h, so ∫f″² there is h·(midpoint² + increment²/12).
        xp = self.knots.__array_namespace__()
        length = xp.diff(self.knots)[:, None]
        increment = 6 * self._taylor_coefficients[:, 3] * length
        midpoint = 2 * self._taylor_coefficients[:, 2] + increment / 2
        return (xp.concatenate([midpoint * xp.sqrt(length), increment * xp.sqrt(length / 12)]),)

    @cached_property
    def coefficient_map(self) -> AnyArray:
        xp, polynomials = self.knots.__array_namespace__(), self._bernstein_coefficients
        return xp.concatenate([polynomials[:, 0], polynomials[-1:, -1]])[: self.size]


def interpolate_quantiles(sorted_values: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Quantiles of R's type 7. `np.quantile` would copy and partition the values again."""
    position = probabilities * (len(sorted_values) - 1)
    below = position.astype(int)
    lower = sorted_values[below]
    upper = sorted_values[np.minimum(below + 1, len(sorted_values) - 1)]
    return lower + (position - below) * (upper - lower)


def _check_values(options: BasisOptions, distinct: np.ndarray, max_gap: float) -> None:
    prefix = f"{options.label}: {options.variable!r}"
    if len(distinct) == 1:
        raise ValueError(f"{prefix} is constant, so there is nothing to smooth")
    gaps = np.diff(distinct)
    i = gaps.argmax()
    if len(gaps) > 1 and gaps[i] > max_gap * (distinct[-1] - distinct[0] - gaps[i]):
        raise ValueError(
            f"{prefix} has no value between {distinct[i]:g} and {distinct[i + 1]:g}, and the "
            f"limit for a gap is {max_gap:g} times the rest of the range. Drop any codes for "
            "missing values, or smooth a transform such as its log."
        )


def _pad_axis(values: AnyArray, axis: int, before: bool = False) -> AnyArray:
    """`values` with one zero appended along `axis`, or prepended if `before`."""
    xp = values.__array_namespace__()
    zeros = xp.zeros((*values.shape[:axis], 1, *values.shape[axis + 1 :]))
    return xp.concatenate([zeros, values] if before else [values, zeros], axis)

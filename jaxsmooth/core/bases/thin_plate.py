"""`bs="tp"`: the thin plate regression spline of Wood (2003), JRSS B 65, 95-114."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jax import lax
from jax.tree_util import register_dataclass

from jaxsmooth.core.bases.base import Basis, BasisOptions, split_space
from jaxsmooth.core.bases.bspline import DEFAULT_MARGIN_K
from jaxsmooth.core.bases.cubic_regression import CubicRegressionBasis
from jaxsmooth.core.bases.eigenpairs import compute_dominant_eigenpairs, generate_probes
from jaxsmooth.core.bases.knot_selection import find_distinct_rows, select_knots
from jaxsmooth.core.design.blocks import DenseBlock
from jaxsmooth.core.numerics.namespaces import get_namespace
from jaxsmooth.core.numerics.pytrees import AnyArray

# By the number of variables, as in mgcv: the default k, the order m of the penalized derivatives,
# and the factor of the radial function, which is r²·log r² for two variables and otherwise r³.
DEFAULT_K = {1: 10, 2: 30, 3: 110}
PENALTY_ORDERS = {1: 2, 2: 2, 3: 3}
KERNEL_FACTORS = {1: 1 / 12, 2: 1 / (16 * math.pi), 3: 1 / (96 * math.pi)}

# An eigenvalue this far below the largest leaves its function about five correct digits, or three.
MIN_EIGENVALUE_RATIOS = {1: 1e-11, 2: 1e-13, 3: 1e-13}
COLLINEARITY_TOLERANCE = 1e-6
MIN_SQUARED_DISTANCE = 1e-200  # keeps the radial function and its gradient finite at a knot
HOST_CHUNK_ENTRIES = 2**14  # of the kernel matrix; its temporaries then stay in the CPU's cache
TRACED_CHUNK_ENTRIES = 2**22


@register_dataclass
@dataclass(frozen=True, eq=False)
class ThinPlateBasis(Basis):
    """f(x) = Σᵢ δᵢη(‖x − knotᵢ‖) + a polynomial, with δ in the kernel's dominant eigenspace.

    The free functions are orthogonal on the knots within each of the two parts, with mean square
    1/size. The reported ones have mean square 1, and their polynomials are centered monomials.

    Attributes:
        knots: (m, d).
        center: (d,): the origin of the monomials.
        radial_weights: (m, rank): δ of each penalized function.
        monomial_weights: (monomials, nullity): each unpenalized function, the constant first.
        root: (rank, size): the penalty's root.
        to_reported: (size, size): `coefficient_map`.
    """

    knots: AnyArray
    center: AnyArray
    radial_weights: AnyArray
    monomial_weights: AnyArray
    root: AnyArray
    to_reported: AnyArray

    name = "tp"
    needs_serial_blas = True
    max_variable_count = 3

    @classmethod
    def check_options(cls, options: BasisOptions) -> None:
        label, variable_count = options.label, 1 + len(options.other_variables)
        for option in ("degree", "n_knots"):
            if getattr(options, option) is not None:
                raise ValueError(f'{label}: bs="tp" has no option {option}; set its size with k')
        if options.knots is not None and variable_count > 1:
            raise ValueError(f'{label}: bs="tp" takes knots only for one variable; set k instead')
        min_k = len(_get_exponents(variable_count)) + 1
        if options.k is not None and options.k < min_k:
            raise ValueError(f'{label}: k={options.k} is too small; bs="tp" needs at least {min_k}')

    @classmethod
    def resolve_degree(cls, degree: int | None) -> None:
        if degree is not None:
            raise ValueError(f'bs="tp" has no option degree; got degree={degree!r}')

    @classmethod
    def get_requested_size(cls, options: BasisOptions) -> int:
        return options.k or 0

    @classmethod
    def from_data(cls, options: BasisOptions, x: np.ndarray, min_default_k: int) -> Basis:
        return cls.from_columns(options, (x,), min_default_k)

    @classmethod
    def from_knots(cls, knots: AnyArray, degree: int | None, x: AnyArray) -> Basis:
        """In one variable and without truncation, it is the natural cubic spline."""
        return CubicRegressionBasis.from_knots(knots, None, x)

    @classmethod
    def from_columns(
        cls, options: BasisOptions, columns: Sequence[np.ndarray], min_default_k: int
    ) -> Basis:
        for name, values in zip((options.variable, *options.other_variables), columns, strict=True):
            if values.min() == values.max():
                raise ValueError(
                    f"{options.label}: {name!r} is constant, so there is nothing to smooth"
                )
        points = np.column_stack(columns)
        is_default = options.knots is None
        distinct = find_distinct_rows(points) if is_default else np.array(options.knots)[:, None]
        k = _select_k(options, len(distinct), len(columns), min_default_k)
        knots, knot_weights = select_knots(distinct, k)

        kernel = np.vstack([_compute_kernel(chunk, knots) for chunk in _split_rows(knots, knots)])
        # With these weights, a subsample's eigenfunctions approximate those of all the points.
        root_weights = np.sqrt(knot_weights)[:, None]
        values, vectors = compute_dominant_eigenpairs(root_weights * kernel * root_weights.T, k)
        min_ratio = MIN_EIGENVALUE_RATIOS[len(columns)]
        resolved_count = np.count_nonzero(np.abs(values / values[0]) > min_ratio)
        if resolved_count < k and len(columns) == 1:
            # B-splines resolve any spacing, and have the same penalty and null space.
            options = options._replace(k=k if is_default else None)
            return CubicRegressionBasis.from_data(options, columns[0], min_default_k)
        if resolved_count < k:
            raise ValueError(
                f"{options.label} has k={k}, but its points resolve only {resolved_count} thin "
                "plate functions: they form distant clusters, or the variables' scales differ "
                "widely. Drop any codes for missing values, rescale the variables, lower k, or "
                "use te()."
            )
        basis = cls._from_eigenpairs(points, knots, root_weights, values, vectors)
        # A fit evaluates its training rows several times, and the kernel dominates its cost.
        vars(basis)["_training_block"] = tuple(columns), basis.build_partial_block(columns, 0, 0)
        return basis

    @classmethod
    def _from_eigenpairs(
        cls,
        points: np.ndarray,
        knots: np.ndarray,
        root_weights: np.ndarray,
        values: np.ndarray,
        vectors: np.ndarray,
    ) -> "ThinPlateBasis":
        center, size = points.mean(axis=0), len(values)
        rms = np.sqrt(np.mean(_evaluate_monomials(points - center) ** 2, axis=0))
        rms[rms == 0] = 1
        monomials = root_weights * _evaluate_monomials(knots - center) / rms
        independent = _find_independent_columns(monomials)
        polynomials, upper = np.linalg.qr(monomials[:, independent])
        to_monomials = np.linalg.inv(upper) * np.sign(np.diag(upper)) * np.sqrt(len(knots) / size)

        # In the weighted coordinates, δ = vectors·γ/values has the values vectors·γ on the knots
        # and the penalty γ'(γ/values). It must be orthogonal to the polynomials.
        weights = vectors / values
        feasible = split_space(weights.T @ polynomials)[1]
        penalties, rotation = np.linalg.eigh(feasible.T @ (feasible / values[:, None]))
        weights = root_weights * weights @ (feasible @ rotation) * np.sqrt(len(knots) / size)
        weights *= np.copysign(1, generate_probes(len(knots), 1).T @ weights)

        rank = len(penalties)
        to_reported = np.eye(size) / np.sqrt(size)
        to_reported[rank:, rank:] = to_monomials
        return cls(
            knots,
            center,
            weights,
            np.diag(1 / rms)[:, independent] @ to_monomials,
            np.sqrt(penalties * len(knots) / size)[:, None] * np.eye(rank, size),
            to_reported,
        )

    @cached_property
    def _training_block(self) -> tuple[tuple[np.ndarray, ...], DenseBlock] | None:
        """The columns that `from_columns` received, and their block. It is not saved or traced."""
        return None

    def build_block(self, x: AnyArray, deriv: int = 0) -> DenseBlock:
        return self.build_partial_block((x,), 0, deriv)

    def build_partial_block(
        self, columns: Sequence[AnyArray], variable: int, deriv: int
    ) -> DenseBlock:
        if self._training_block is not None and deriv == 0:
            training_columns, block = self._training_block
            if all(a is b for a, b in zip(columns, training_columns, strict=True)):
                return block
        if deriv > (max_order := 1 if self.variable_count == 2 else 2):
            raise ValueError(
                f"A thin plate spline of {self.variable_count} variable(s) has continuous "
                f"derivatives up to order {max_order}; got deriv={deriv}. Use te() instead"
            )
        xp = get_namespace(self.knots, tuple(columns))
        points = xp.column_stack(columns)

        def evaluate_radial(rows: AnyArray) -> AnyArray:
            return _compute_kernel(rows, self.knots, variable, deriv) @ self.radial_weights

        if xp is np:
            radial = np.vstack(list(map(evaluate_radial, _split_rows(points, self.knots))))
        elif len(points) <= (chunk_size := TRACED_CHUNK_ENTRIES // len(self.knots)):
            radial = evaluate_radial(points)
        else:
            radial = lax.map(
                lambda row: evaluate_radial(row[None])[0], points, batch_size=chunk_size
            )
        monomials = _evaluate_monomials(points - self.center, variable, deriv)
        return DenseBlock(xp.hstack([radial, monomials @ self.monomial_weights]))

    @property
    def variable_count(self) -> int:
        return self.knots.shape[1]

    @property
    def local_coefficients(self) -> np.ndarray:
        return np.eye(self.size)[None]

    @property
    def size(self) -> int:
        return self.root.shape[1]

    @property
    def penalty_roots(self) -> tuple[AnyArray, ...]:
        return (self.root,)

    @property
    def null_space(self) -> np.ndarray:
        return np.eye(self.size)[:, len(self.root) :] * np.sqrt(self.size)

    @property
    def interior(self) -> slice:
        return slice(0, len(self.root))

    @property
    def coefficient_map(self) -> AnyArray:
        return self.to_reported

    def diagonalize_penalties(self, scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.eye(self.size, len(self.root)), np.diag(self.root)[None] ** 2

    def build_margin_coefficient_map(self, x: np.ndarray, count: int) -> np.ndarray:
        return self.evaluate(np.linspace(x.min(), x.max(), count))


def _select_k(
    options: BasisOptions, distinct_count: int, variable_count: int, min_default_k: int
) -> int:
    min_k, k = len(_get_exponents(variable_count)) + 1, options.k
    if k is None:
        default = DEFAULT_K[variable_count] * min_default_k // DEFAULT_K[1]
        k = max(min(DEFAULT_MARGIN_K if options.is_margin else default, distinct_count), min_k)
    if k > distinct_count:
        names = ", ".join(map(repr, (options.variable, *options.other_variables)))
        subject = "knots" if options.knots else names if variable_count == 1 else f"({names})"
        raise ValueError(
            f"{options.label} has k={k}, but {subject} has only {distinct_count} distinct values. "
            "Lower k, or use a linear or factor term."
        )
    return k


def _split_rows(points: np.ndarray, knots: np.ndarray) -> list[np.ndarray]:
    chunk_size = max(HOST_CHUNK_ENTRIES // len(knots), 16)
    return np.split(points, range(chunk_size, len(points), chunk_size))


def _compute_kernel(
    points: AnyArray, knots: AnyArray, variable: int = 0, deriv: int = 0
) -> AnyArray:
    """η(‖point − knot‖), or its `deriv`th derivative in one `variable`: (points, knots)."""
    xp, variable_count = get_namespace(points, knots), knots.shape[1]
    offsets = [points[:, i, None] - knots[:, i] for i in range(variable_count)]
    squared: AnyArray = MIN_SQUARED_DISTANCE
    for offset in offsets:
        squared += offset * offset
    factor, offset = KERNEL_FACTORS[variable_count], offsets[variable]
    if variable_count == 2:
        logarithm = xp.log(squared)
        return factor * (2 * offset * (logarithm + 1) if deriv else squared * logarithm)
    distance = xp.sqrt(squared)
    if deriv == 2:
        return 3 * factor * (distance + offset * offset / distance)
    return factor * distance * (3 * offset if deriv else squared)


def _get_exponents(variable_count: int) -> list[tuple[int, ...]]:
    """The exponents of each unpenalized monomial, by increasing degree."""
    order = PENALTY_ORDERS[variable_count]
    exponents = (powers[::-1] for powers in itertools.product(range(order), repeat=variable_count))
    return sorted((powers for powers in exponents if sum(powers) < order), key=sum)


def _evaluate_monomials(points: AnyArray, variable: int = 0, deriv: int = 0) -> AnyArray:
    """The unpenalized monomials, or their `deriv`th derivatives in one `variable`."""
    xp, columns = get_namespace(points), []
    for powers in _get_exponents(points.shape[1]):
        column = xp.full(len(points), float(math.perm(powers[variable], deriv)))
        for i, power in enumerate(powers):
            for _ in range(power - deriv * (i == variable)):
                column = column * points[:, i]
        columns.append(column)
    return xp.column_stack(columns)


def _find_independent_columns(monomials: np.ndarray) -> list[int]:
    """The monomials that earlier ones do not span, as they would on collinear points."""
    indices, tolerance = [0], COLLINEARITY_TOLERANCE * np.sqrt(len(monomials))
    for index in range(1, monomials.shape[1]):
        _, upper = np.linalg.qr(monomials[:, [*indices, index]])
        if abs(upper[-1, -1]) > tolerance:
            indices.append(index)
    return indices

"""The `Basis` interface: everything that the rest of the package knows about a smooth's basis."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, ClassVar, NamedTuple

import numpy as np

from jaxsmooth.core.design.blocks import Block, multiply_block
from jaxsmooth.core.numerics.pytrees import AnyArray


class BasisOptions(NamedTuple):
    """The options of `s()`, or of one margin of `te()`. None selects the basis's default."""

    label: str  # of the term, for error messages
    variable: str
    k: int | None = None
    degree: int | None = None
    n_knots: int | None = None
    knots: tuple[float, ...] | None = None
    is_margin: bool = False
    other_variables: tuple[str, ...] = ()  # of `s(x, z)`, after `variable`
    constraint: str | None = None


class Basis(ABC):
    """A space of functions with `size` free coefficients, and its penalties.

    A subclass is a frozen pytree dataclass with an entry in `registry.BASES`. Its free coefficients
    are chosen for numerical stability, and `coefficient_map` converts them to the reported ones.

    Everything except `from_data`, `from_columns` and `diagonalize_penalties` computes with the
    array library of its inputs, so it runs on NumPy arrays and differentiably on JAX arrays.
    Matrices are cached on the instance: pass a basis that holds JAX arrays to a transformed
    function as an argument, not in a closure.
    """

    name: ClassVar[str]  # the value of `bs`
    # Whether the first reported coefficient is a constant, to be merged with the model's intercept.
    # Otherwise the reported coefficients absorb the sum-to-zero constraint.
    reports_intercept: ClassVar[bool] = False
    # Whether ML reports its estimate of σ, as lme does, and not RSS/(n − edf), as gam does.
    reports_ml_scale: ClassVar[bool] = False
    # Whether `coefficient_map` is well conditioned enough to decide ranks with.
    has_stable_coefficients: ClassVar[bool] = True
    # Whether `from_columns` makes many mid-sized BLAS calls, which threads would slow down.
    needs_serial_blas: ClassVar[bool] = False
    max_variable_count: ClassVar[int] = 1

    @classmethod
    @abstractmethod
    def check_options(cls, options: BasisOptions) -> None:
        """Raise ValueError if this basis does not support `options`, whatever the data."""

    @classmethod
    @abstractmethod
    def resolve_degree(cls, degree: int | None) -> int | None:
        """The validated option `degree`, or its default."""

    @classmethod
    @abstractmethod
    def get_requested_size(cls, options: BasisOptions) -> int:
        """Approximately the `size` that `options` imply, or 0 if the data determine it."""

    @classmethod
    @abstractmethod
    def from_data(cls, options: BasisOptions, x: np.ndarray, min_default_k: int) -> "Basis":
        """Choose the size and the knots for the values `x`, on the host.

        `min_default_k` is a lower bound on the default k, if `x` has that many distinct values.
        """

    @classmethod
    @abstractmethod
    def from_knots(cls, knots: AnyArray, degree: int | None, x: AnyArray) -> "Basis":
        """The basis for the arguments of `core.smooth`, whose arrays may be traced."""

    @abstractmethod
    def build_block(self, x: AnyArray, deriv: int = 0) -> Block:
        """The local columns at `x`, which has one entry per row, or their `deriv`th derivatives."""

    @property
    @abstractmethod
    def local_coefficients(self) -> AnyArray:
        """Each basis function's coefficients of the local columns: (cells, width, size)."""

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of free coefficients."""

    @property
    @abstractmethod
    def penalty_roots(self) -> tuple[AnyArray, ...]:
        """One matrix Dⱼ per λⱼ, such that the penalty is Σⱼ λⱼ‖Dⱼ·coefficients‖²."""

    @property
    @abstractmethod
    def null_space(self) -> AnyArray:
        """The unpenalized functions' coefficients, (size, nullity), starting with f(x) = 1."""

    @property
    @abstractmethod
    def interior(self) -> slice:
        """Free coefficients that complement `null_space`, so that their penalty is definite."""

    @property
    @abstractmethod
    def coefficient_map(self) -> AnyArray:
        """The invertible matrix that maps the free coefficients to the reported ones."""

    @property
    def nullity(self) -> int:
        return self.null_space.shape[1]

    @property
    def band_width(self) -> int | None:
        """The number of subdiagonals of the Gram matrix and the penalty; None if not banded."""
        return None

    @property
    def variable_count(self) -> int:
        return 1

    @classmethod
    def from_columns(
        cls, options: BasisOptions, columns: Sequence[np.ndarray], min_default_k: int
    ) -> "Basis":
        """`from_data` for a vector of values of each variable."""
        (x,) = columns
        return cls.from_data(options, x, min_default_k)

    def build_partial_block(self, columns: Sequence[AnyArray], variable: int, deriv: int) -> Block:
        """`build_block` for a vector of each variable, with derivatives in `columns[variable]`."""
        return self.build_block(columns[variable], deriv)

    def diagonalize_penalties(self, scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Coordinates in which every penalty is diagonal. The default is for one penalty.

        Args:
            scales: `compute_column_scales`, without which small basis functions would be lost to
                rounding in the change of basis.

        Returns:
            The (size, m) free coefficients of functions that complement `null_space`, each with
            unit norm once multiplied by `scales`, and the (penalties, m) diagonals. A function
            that no penalty applies to is ignored.
        """
        (root,) = self.penalty_roots
        vectors, values = diagonalize_penalty(root / scales, self.null_space * scales[:, None])
        return vectors / scales[:, None], values[None]

    def evaluate(self, x: AnyArray, deriv: int = 0) -> AnyArray:
        """The basis functions at `x`, or their `deriv`th derivatives: (len(x), size)."""
        coefficients = self.local_coefficients.reshape(-1, self.size)
        return multiply_block(self.build_block(x, deriv), coefficients)

    def build_derivative_coefficients(self, order: int) -> np.ndarray:
        """K such that K·coefficients ≥ 0 makes derivative `order`, 1 or 2, nonnegative at all x."""
        raise ValueError(
            f'constraint= needs B-splines that are not periodic, such as bs="cr" or "ps"; '
            f"got bs={self.name!r}"
        )

    def compute_column_scales(self, means: AnyArray) -> AnyArray:
        """The relative magnitude, at most 1, of each basis function, from its mean on the data."""
        return means.__array_namespace__().ones(self.size)

    def compute_fixed_effects(self, means: AnyArray | None) -> tuple[AnyArray, AnyArray]:
        """The split into fixed and random effects that ML uses: see `compute_fixed_effects`."""
        return compute_fixed_effects(self.coefficient_map, self.null_space, means)

    def build_margin_coefficient_map(self, x: np.ndarray, count: int) -> np.ndarray:
        """`coefficient_map` for a margin of a tensor product, whose coefficients are values.

        They are the values at the knots, or else at `count` equally spaced points across `x`.
        """
        return self.coefficient_map

    def format_coefficient_names(self, variable: str, count: int) -> list[str]:
        """The suffixes of the names of a term's `count` reported coefficients."""
        return [str(number) for number in range(1, count + 1)]

    def select_blup_indices(self, indices: np.ndarray) -> np.ndarray:
        """Those of the reported coefficients' `indices` that `Fit.blup` returns."""
        return indices

    def to_state(self) -> tuple[Any, ...]:
        """The name and then the fields, for `registry.load_basis`."""
        return self.name, *(getattr(self, field.name) for field in fields(self))  # type: ignore[arg-type]


def split_space(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Orthonormal bases of the span of `columns` and of its orthogonal complement."""
    orthonormal = np.linalg.qr(columns, mode="complete")[0]
    return orthonormal[:, : columns.shape[1]], orthonormal[:, columns.shape[1] :]


def diagonalize_penalty(root: np.ndarray, null: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Orthonormal eigenvectors of root'root, whose null space is `null`, and the eigenvalues.

    The root's singular values keep twice the digits that the penalty's eigenvalues would.
    """
    null, complement = split_space(null)
    _, singular_values, rotation = np.linalg.svd(root @ complement, full_matrices=False)
    vectors = np.hstack([complement @ rotation.T, null])
    return vectors, np.concatenate([singular_values**2, np.zeros(null.shape[1])])


def center_columns(columns: AnyArray, constant: AnyArray, means: AnyArray) -> AnyArray:
    """Subtract each function's mean. `constant` is the (size, 1) coefficients of f(x) = 1."""
    return columns - constant * (means @ columns)


def compute_fixed_effects(
    coefficient_map: AnyArray, null_space: AnyArray, means: AnyArray | None
) -> tuple[AnyArray, AnyArray]:
    """mgcv's split into fixed and random effects, centered unless the column `means` are None.

    ML treats the penalty's range in the reported coefficients as random.

    Returns:
        The (nullity, size) functionals that vanish on that range, and the log-determinant of the
        Gram matrix of the reported null space, on which the value of REML depends.
    """
    xp = (null_space if means is None else means).__array_namespace__()
    if means is not None:
        null_space = center_columns(null_space[:, 1:], null_space[:, :1], means)
    reported = coefficient_map @ null_space
    functionals = reported.T @ coefficient_map
    if means is not None:
        functionals = xp.concatenate([means[None], functionals])
    return functionals, xp.linalg.slogdet(reported.T @ reported)[1]

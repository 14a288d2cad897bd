"""Random effects from arrays, added to the spec of a `core.Model`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import block_diag

from jaxsmooth.core.design.design_matrix import Coefficients
from jaxsmooth.core.model.penalties import DiagonalPenalty, Penalty
from jaxsmooth.core.model.spec import ColumnSpec, ModelSpec, RandomInput, RandomTermSpec
from jaxsmooth.core.numerics.linalg import compute_inverse_root, invert_general
from jaxsmooth.core.numerics.pytrees import AnyArray
from jaxsmooth.core.numerics.validation import as_float
from jaxsmooth.core.random_effects.factors import DenseTerm, RandomFactors
from jaxsmooth.core.random_effects.registry import select_covariance_structure

LOG_LAM_RANGE = np.array([-4.0, 1.0])  # relative to the log weight of an average group


class RandomEffect(NamedTuple):
    """A random term of a `Model`: for each level of `labels`, q correlated effects of `columns`.

    Attributes:
        labels: (n,) labels of any type. If they are traced, integer codes below `level_count`.
        columns: (n,) or (n, q) values that the effects multiply; by default an intercept.
        level_count: The number of levels, if `labels` are integer codes. Otherwise the levels are
            the sorted distinct labels.
    """

    labels: Any
    columns: Any = None
    level_count: int | None = None


class TermShape(NamedTuple):
    level_count: int
    is_blocked: bool  # whether the term belongs to the largest grouping factor


class StackedPenalty(NamedTuple):
    """Any penalties on the leading columns, and then diagonal ones on the random effects'."""

    leading: Any  # a `MatrixPenalty`, whose λ come first
    random: DiagonalPenalty

    def compute_total(self, lam: Array) -> tuple[Array, Array]:
        count, size = self.leading.matrices.shape[:2]
        matrix, diagonal = self.leading.compute_total(lam[:count])[0], self._get_diagonal(lam)
        return jnp.pad(matrix, (0, len(diagonal))), jnp.pad(diagonal, (size, 0))

    def compute_logdet(self, lam: Array, unpenalized: Array) -> Array:
        count, size = self.leading.matrices.shape[:2]
        leading = self.leading.compute_logdet(lam[:count], unpenalized[:size])
        return leading + jnp.sum(jnp.log(self._get_diagonal(lam)))

    def _get_diagonal(self, lam: Array) -> Array:
        return self.random.compute_total(lam[len(self.leading.matrices) :])[1]


def read_random_effects(
    random: RandomEffect | Sequence[RandomEffect | tuple], n: int
) -> tuple[tuple[RandomInput, ...], tuple[TermShape, ...]]:
    """Check a caller's terms. Those with equal labels belong to one grouping factor."""
    entries = [random] if isinstance(random, RandomEffect) else random
    if not isinstance(entries, Sequence) or not all(isinstance(e, tuple) for e in entries):
        raise TypeError("random must be a core.RandomEffect(labels, columns), or a list of them")
    terms = [_read_term(RandomEffect(*entry), n) for entry in entries]

    def have_equal_codes(left: Any, right: Any) -> bool:
        are_concrete = isinstance(left, np.ndarray) and isinstance(right, np.ndarray)
        return left is right or (are_concrete and np.array_equal(left, right))

    # is_same[i, j]: whether terms i and j have one grouping factor.
    is_same = np.array(
        [[m == k and have_equal_codes(a.codes, b.codes) for b, k in terms] for a, m in terms]
    )
    sizes = [count * data.values.shape[1] for data, count in terms]
    is_blocked = is_same[np.argmax(is_same @ sizes)].tolist() if terms else []
    shapes = map(TermShape, (count for _, count in terms), is_blocked)
    return tuple(data for data, _ in terms), tuple(shapes)


def add_random_effects(
    spec: ModelSpec, randoms: Sequence[RandomInput], shapes: Sequence[TermShape]
) -> ModelSpec:
    """`spec` with the terms. Their scalar variances' λ follow the penalties', and θ comes last."""
    size, penalty_count = len(spec.null_selector), len(spec.log_lam_range)
    classes = [select_covariance_structure(data.values.shape[1]) for data in randoms]
    first_theta = penalty_count + sum(option.is_penalty for option in classes)
    next_parameter = {True: penalty_count, False: first_theta}  # by `is_penalty`
    terms, groups, dense_terms, ranges = [], [], [], [spec.log_lam_range]
    to_theta: list[AnyArray] = [jnp.zeros((0, 0))]
    column_parameters: list[int] = []  # the index of each ordinary column's first parameter
    for data, (level_count, is_blocked), option in zip(randoms, shapes, classes, strict=True):
        structure = option(data.values.shape[1], next_parameter[option.is_penalty])
        next_parameter[option.is_penalty] = structure.indices.stop
        moments = lax.stop_gradient(data.values.T @ data.values) / len(data.values)
        moments += jnp.diag(1e-13 * jnp.diag(moments) + 1e-100)
        if option.is_penalty:
            whitening = jnp.eye(1)
            ranges.append(jnp.log(moments / level_count) + LOG_LAM_RANGE)
        else:  # lower triangular, so that it maps one Cholesky factor to another
            whitening = compute_inverse_root(moments[::-1, ::-1])[1].T[::-1, ::-1]
            to_theta.append(structure.build_parameter_map(cast(np.ndarray, whitening)))
        terms.append(RandomTermSpec(whitening, level_count, is_blocked))
        if is_blocked:
            groups.append(structure)
            continue
        if not option.is_penalty:
            dense_terms.append(DenseTerm(size + len(column_parameters), level_count, structure))
        column_parameters += [structure.first_index] * level_count * structure.size

    indices, padding = np.array(column_parameters, int), (0, len(column_parameters))
    diagonals = np.arange(penalty_count, first_theta)[:, None] == indices
    random_penalty = DiagonalPenalty(1.0 * diagonals, 1.0 * (indices >= first_theta))
    parameter_map, old = block_diag(*to_theta), spec.reparameterization
    group_count = next(shape.level_count for shape in shapes if shape.is_blocked)
    return replace(
        spec,
        columns=ColumnSpec(random_terms=tuple(terms), group_count=group_count),
        penalty=cast(Penalty, StackedPenalty(spec.penalty, random_penalty)),
        log_lam_range=jnp.vstack(ranges),
        null_selector=jnp.pad(spec.null_selector, [padding, (0, 0)]),
        fixed_effect_functionals=jnp.pad(spec.fixed_effect_functionals, [padding, (0, 0)]),
        reparameterization=old._replace(
            to_coef=jnp.pad(old.to_coef, [(0, 0), padding]),
            from_coef=jnp.pad(old.from_coef, [padding, (0, 0)]),
            to_theta=parameter_map,
            from_theta=invert_general(parameter_map) if len(parameter_map) else parameter_map,
        ),
        random=RandomFactors(tuple(groups), tuple(dense_terms)),
    )


def split_effects(terms: Sequence[RandomTermSpec], coefs: Coefficients, start: int) -> list[Array]:
    """Each term's effects (levels, q) in its columns' units. They follow `start` fixed effects."""
    effects, dense, groups = [], coefs.dense[start:], coefs.groups
    for term in terms:
        size = len(term.whitening)
        if term.is_blocked:
            working, groups = jnp.split(groups, [size], axis=1)
        else:
            working, dense = jnp.split(dense, [term.level_count * size])
        effects.append(working.reshape(-1, size) @ term.whitening.T)
    return effects


def _read_term(term: RandomEffect, n: int) -> tuple[RandomInput, int]:
    codes, level_count = term.labels, term.level_count
    values = jnp.ones(n) if term.columns is None else as_float(term.columns)
    if np.shape(codes) != (n,) or values.shape[:1] != (n,) or values.ndim > 2 or not values.size:
        raise ValueError(
            f"A random term needs labels of shape ({n},) and columns of shape ({n},) or ({n}, q); "
            f"got {np.shape(codes)} and {values.shape}"
        )
    if isinstance(codes, jax.core.Tracer):
        if level_count is None or not jnp.issubdtype(codes.dtype, jnp.integer):
            raise ValueError("Traced labels must be integer codes, and need level_count=")
        # A code out of range makes the fit's status INVALID_INPUT.
        values = (values.T * jnp.where((codes >= 0) & (codes < level_count), 1, jnp.nan)).T
    elif level_count is None:
        labels = np.asarray(codes)
        if (labels != labels).any() or (labels.dtype == object and None in labels):
            raise ValueError("The labels of a random term have a missing value")
        levels, codes = np.unique(labels, return_inverse=True)
        level_count = len(levels)
    elif np.isin(codes := np.asarray(codes), np.arange(level_count)).all():
        codes = codes.astype(int)
    else:
        raise ValueError(
            f"With level_count={level_count}, labels must be from 0 to {level_count - 1}"
        )
    return RandomInput(codes, values.reshape(n, -1)), level_count

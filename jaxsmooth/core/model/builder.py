"""The one builder of a `WorkingModel`. It is pure, and runs on NumPy or traced JAX columns."""

from collections.abc import Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmooth.core.bases.tensor_product import build_tensor_block
from jaxsmooth.core.design.blocks import Block, DenseBlock, IndicatorBlock, ProductBlock
from jaxsmooth.core.design.design_matrix import DesignMatrix
from jaxsmooth.core.design.sparsity import Sparsity, find_sparsity
from jaxsmooth.core.model.decorrelation import densify_varying_blocks
from jaxsmooth.core.model.spec import (
    ColumnSpec,
    ModelColumns,
    ModelSpec,
    RandomInput,
    SmoothInput,
    SmoothSpec,
)
from jaxsmooth.core.model.working_model import BandStructure, WorkingModel, has_many_columns
from jaxsmooth.core.numerics.pytrees import AnyArray
from jaxsmooth.core.random_effects.autoregression import Series

MAX_COLUMNS = 5000  # of a dense factorization


def build_model(
    spec: ModelSpec,
    columns: ModelColumns,
    smooth_blocks: Sequence[Block] | None = None,
    sparsity: Sparsity | None = None,
) -> WorkingModel:
    """The model of `spec` on the rows of `columns`. It is differentiable in both.

    `smooth_blocks` is `build_smooth_block` of each smooth, and `sparsity` is
    `find_design_sparsity`, if the caller has already computed them.
    """
    design, band = build_design(spec.columns, columns, smooth_blocks), None
    if not spec.splits_series:
        sparsity = sparsity or find_design_sparsity(spec.columns, columns, design.sizes)
    design, series = replace(design, sparsity=sparsity), None
    if spec.series is not None and columns.series is not None:
        series = Series.from_input(spec.series, columns.series)
        ordinary_count = sum(not term.is_blocked for term in spec.columns.random_terms)
        design = densify_varying_blocks(design, 0 if spec.splits_series else ordinary_count)
    if spec.band is not None:
        block = design.blocks[-1]
        band_design = DesignMatrix((block,), (spec.band.local_basis,), None, design.n)
        band = BandStructure(band_design, spec.band.penalty, spec.band.to_working, spec.band.width)
    terms = spec.columns.random_terms
    group_column_count = sum(
        term.level_count * len(term.whitening) for term in terms if term.is_blocked
    )
    return WorkingModel(
        design,
        spec.penalty,
        spec.log_lam_range,
        spec.null_selector,
        spec.fixed_effect_functionals,
        spec.reparameterization,
        columns.offset,
        band,
        spec.schur_partitions,
        series=series,
        constraints=spec.constraints,
        random=spec.random,
        may_interpolate=has_many_columns(len(spec.null_selector) + group_column_count, design.n),
        has_random_effects=bool(terms),
        has_one_factor=bool(terms) and all(term.is_blocked for term in terms),
    )


def find_design_sparsity(
    spec: ColumnSpec, columns: ModelColumns, sizes: list[int]
) -> Sparsity | None:
    """The sparsity of the design whose blocks have `sizes`. Traced codes have none."""
    pairs = list(zip(spec.random_terms, columns.randoms, strict=True))
    if len({term.is_blocked for term, _ in pairs}) < 2:
        return None
    if not all(isinstance(data.codes, np.ndarray) for _, data in pairs):
        if sum(sizes) > MAX_COLUMNS:
            raise ValueError(
                f"This model has {sum(sizes):,} columns, and above {MAX_COLUMNS:,} it needs its "
                "factors to be nested, so their codes must be NumPy arrays and cannot be traced."
            )
        return None
    # The pattern does not depend on the values, which may be traced.
    patterns = [RandomInput(codes, np.ones(values.shape)) for _, (codes, values) in pairs]
    terms = [replace(term, whitening=np.eye(len(term.whitening))) for term, _ in pairs]
    blocks, groups = build_random_blocks(replace(spec, random_terms=tuple(terms)), patterns)
    assert groups is not None
    ordinary = zip([term for term in terms if not term.is_blocked], blocks, strict=True)
    indexed = enumerate(ordinary, len(sizes) - len(blocks))
    return find_sparsity(
        groups, sizes, {i: block for i, (term, block) in indexed if term.basis is None}
    )


def build_design(
    spec: ColumnSpec, columns: ModelColumns, smooth_blocks: Sequence[Block] | None = None
) -> DesignMatrix:
    """The working columns of `spec` on the rows of `columns`."""
    parametric = [] if columns.fixed is None else [_build_parametric_block(spec, columns.fixed)]
    if smooth_blocks is None:
        pairs = zip(spec.smooths, columns.smooths, strict=True)
        smooth_blocks = [build_smooth_block(smooth, data) for smooth, data in pairs]
    local_bases = [smooth.local_basis for smooth in spec.smooths]
    random, groups = build_random_blocks(spec, columns.randoms)
    random_bases = [term.basis for term in spec.random_terms if not term.is_blocked]
    return DesignMatrix(
        (*parametric, *smooth_blocks, *random),
        (*[None] * len(parametric), *local_bases, *random_bases[: len(random)]),
        groups,
        columns.row_count,
    )


def build_smooth_block(
    spec: SmoothSpec, data: SmoothInput, margin: int = 0, deriv: int = 0
) -> Block:
    """A smooth's local columns, or their `deriv`th derivatives in the variable of `margin`."""
    block = build_tensor_block(spec.margins, data.x, margin, deriv)
    if data.by_codes is not None:
        return ProductBlock(IndicatorBlock(data.by_codes, spec.level_count), block)
    return block if data.by is None else ProductBlock(block, DenseBlock(data.by[:, None]))


def build_random_blocks(
    spec: ColumnSpec, randoms: Sequence[RandomInput]
) -> tuple[list[Block], Block | None]:
    """The blocks that count as ordinary columns, and the block of the largest grouping factor.

    If no term is blocked, the latter is one group of zeros, so every mixed model has groups.
    """
    if not randoms:
        return [], None
    ordinary: list[Block] = []
    blocked = []
    for term, (codes, values) in zip(spec.random_terms, randoms, strict=True):
        if len(term.whitening) > 1:
            values = values @ term.whitening
        if term.is_blocked:
            blocked.append(values)
            indicators = IndicatorBlock(codes, spec.group_count)
        else:
            ordinary.append(
                ProductBlock(IndicatorBlock(codes, term.level_count), DenseBlock(values))
            )
    if not blocked:
        zeros = np.zeros((len(codes), 1))
        return ordinary, ProductBlock(
            IndicatorBlock(np.zeros(len(codes), np.int32), 1), DenseBlock(zeros)
        )
    xp = jnp if any(isinstance(values, Array) for values in blocked) else np
    values = blocked[0] if len(blocked) == 1 else xp.hstack(blocked)
    return ordinary, ProductBlock(indicators, DenseBlock(values))


def build_unexplained_effects(
    spec: ColumnSpec, randoms: Sequence[RandomInput]
) -> tuple[AnyArray, ...]:
    """Each term's values (n, q) for the part of its effects that has no working coefficients."""
    parts = []
    for term, (codes, values) in zip(spec.random_terms, randoms, strict=False):
        xp = jnp if isinstance(codes, Array) else np
        variances = term.residual_variances
        deviations = codes < 0 if variances is None else xp.sqrt(xp.asarray(variances))[codes]
        parts.append(values * deviations[:, None])
    return tuple(parts)


def _build_parametric_block(spec: ColumnSpec, fixed: AnyArray) -> Block:
    if spec.has_compact_intercept:
        return IndicatorBlock(np.zeros(len(fixed), np.int8), 1)
    if spec.whitening is None or spec.center is None:
        return DenseBlock(fixed)
    return DenseBlock((spec.whitening.T @ (fixed.T - spec.center[:, None])).T)

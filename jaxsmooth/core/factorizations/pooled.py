"""The dense factorization with groups summed by class, for models with few other columns.

Groups of one class share G. A balanced design has one class, and a random intercept has a class for
each group size.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import register_dataclass

from jaxsmooth.core.design.blocks import IndicatorBlock
from jaxsmooth.core.factorizations.base import FactorizationRequest
from jaxsmooth.core.factorizations.dense import DenseFactorization
from jaxsmooth.core.factorizations.groups import (
    MAX_UNROLLED_EFFECTS,
    GroupCrossProducts,
    compute_conditional_covariance,
)
from jaxsmooth.core.model.cross_products import CrossProducts
from jaxsmooth.core.model.working_model import WorkingModel

MAX_COLUMNS = 8


class ClassSums(NamedTuple):
    group_gram: Array  # (q, q, classes)
    moments: Array  # (p + 1, p + 1, entries of M · classes)
    group_counts: Array  # (classes,)


@register_dataclass
@dataclass(frozen=True)
class PooledFactorization(DenseFactorization):
    """A trial costs O(p³ + classes·p²)."""

    class_codes: IndicatorBlock | None = None  # without them, each group is a class
    sums: ClassSums | None = None

    @classmethod
    def supports(cls, model: WorkingModel, request: FactorizationRequest) -> bool:
        groups = model.design.groups
        return (
            groups is not None
            and groups.width <= MAX_UNROLLED_EFFECTS
            and sum(model.design.sizes) <= MAX_COLUMNS
        )

    @classmethod
    def prepare(
        cls, model: WorkingModel, weights: Array, request: FactorizationRequest
    ) -> tuple[Self, Array]:
        prepared, is_deficient = super().prepare(model, weights, request)
        return replace(prepared, class_codes=request.group_class_codes), is_deficient

    def with_products(self, products: CrossProducts) -> Self:
        codes = self.class_codes
        gram, cross, multiplicities = GroupCrossProducts.from_cross_products(self.model, products)

        def sum_by_class(values: Array) -> Array:
            weighted = values * multiplicities
            if codes is None:
                return weighted
            return jax.ops.segment_sum(weighted.T, codes.codes, codes.cell_count).T

        def sum_outer_products(i: int, j: int) -> Array:
            outer = cross[i][:, None] * cross[j]
            return sum_by_class(outer if i == j else outer + outer.swapaxes(0, 1))

        counts = sum_by_class(jnp.ones(gram.shape[-1]))
        moments = [sum_outer_products(i, j) for i in range(len(gram)) for j in range(i + 1)]
        class_gram = sum_by_class(gram) / jnp.where(counts == 0, 1, counts)
        return replace(
            self,
            products=products,
            sums=ClassSums(class_gram, jnp.concatenate(moments, -1), counts),
        )

    @property
    def is_balanced(self) -> bool:
        has_one_class = self.class_codes is not None and self.class_codes.cell_count == 1
        return has_one_class and not self.model.random.dense_terms

    def _eliminate_groups(self, params: Array) -> tuple[Array, Array]:
        assert self.sums is not None
        gram, moments, group_counts = self.sums
        factor = self.model.random.build_group_factor(params)
        logdets, covariance = compute_conditional_covariance(factor, gram)
        return jnp.sum(group_counts * logdets), moments @ jnp.concatenate(list(covariance.values()))

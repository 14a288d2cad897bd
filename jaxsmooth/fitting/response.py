"""The response, weights and counts as a compiled fit takes them."""

from typing import NamedTuple

from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.numerics.pytrees import AnyArray


class Response(NamedTuple):
    """Padded rows, the first `n` of them data. Columns of ones are omitted, to save memory."""

    y: AnyArray
    n: int
    weights: AnyArray = None
    counts: AnyArray = None

    def to_observations(self) -> Observations:
        xp, size = self.y.__array_namespace__(), len(self.y)
        weights = xp.ones(size) if self.weights is None else self.weights
        counts = (xp.arange(size) < self.n).astype(float) if self.counts is None else self.counts
        return Observations(self.y, weights, counts)

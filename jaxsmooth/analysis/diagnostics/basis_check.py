"""Whether each smooth has enough basis functions: the neighbor check of Wood (2017), §5.9."""

import numpy as np
import pandas as pd

from jaxsmooth.analysis.term_tests import compute_term_edf
from jaxsmooth.batch.random import make_key_data
from jaxsmooth.batch.sizes import check_count
from jaxsmooth.core.model.spec import SmoothInput
from jaxsmooth.fitting.estimate import Estimate

MAX_ROWS = 20_000
NEIGHBOR_COUNT = 3


def check_k(
    estimate: Estimate, residuals: np.ndarray, permutations: int, seed: int
) -> pd.DataFrame:
    """One row per smooth component: k_prime, edf, k_index and its permutation p_value."""
    count = check_count("permutations", permutations)
    generator = np.random.default_rng(make_key_data(seed))
    components, records = estimate.builder.spec.components, []
    for component, edf in zip(components, compute_term_edf(estimate), strict=True):
        data = estimate.builder.table.smooths[component.term]
        rows = np.arange(len(residuals))
        rows = rows if component.level is None else rows[data.by_codes == component.level]
        # Shuffling also breaks ties in x, where the data's order may carry other patterns.
        rows = generator.choice(rows, min(len(rows), MAX_ROWS), replace=False)
        values = residuals[rows] if data.by is None else residuals[rows] * np.sign(data.by[rows])
        index = p_value = np.nan
        if len(rows) > NEIGHBOR_COUNT and values.any():
            pairs = _find_neighbor_pairs(data, rows)
            index = _compute_k_index(values, *pairs)
            permuted = (generator.permutation(values) for _ in range(count))
            null_samples = np.array([_compute_k_index(sample, *pairs) for sample in permuted])
            p_value = (1 + np.sum(null_samples <= index)) / (1 + count)
        records.append((component.stop - component.start, edf, index, p_value))
    labels = pd.Index([component.label for component in components], name="term")
    return pd.DataFrame(records, labels, ["k_prime", "edf", "k_index", "p_value"])


def _find_neighbor_pairs(data: SmoothInput, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of indices into `rows` that are close in the smoothed variables."""
    if len(data.x) == 1:
        order = np.argsort(data.x[0][rows], kind="stable")
        return order[:-1], order[1:]
    from scipy.spatial import KDTree

    points = np.column_stack([(x[rows] - x.mean()) / x.std() for x in data.x])
    nearest = KDTree(points).query(points, NEIGHBOR_COUNT + 1)[1]
    first, column = np.nonzero(nearest != np.arange(len(rows))[:, None])
    return first, nearest[first, column]


def _compute_k_index(values: np.ndarray, first: np.ndarray, second: np.ndarray) -> float:
    """The variance estimated from neighbors' differences, over the mean square of `values`."""
    return np.mean((values[first] - values[second]) ** 2) / (2 * np.mean(values**2))

"""Concurvity: how much of each smooth the model's other terms can reproduce."""

import numpy as np
import pandas as pd

from jaxsmooth.analysis.column_spaces import build_orthonormal_map, compute_cross_products
from jaxsmooth.fitting.estimate import Estimate


def compute_concurvity(estimate: Estimate) -> pd.DataFrame:
    """One row per smooth component: mgcv's "worst" and "observed" measures."""
    spec, records = estimate.builder.spec, []
    products = compute_cross_products([spec.build_design(estimate.builder.table)])
    for component in spec.components:
        indices = np.arange(component.start, component.stop)
        others = build_orthonormal_map(products, np.delete(np.arange(spec.size), indices))
        projection = others.T @ products
        cosines = np.linalg.svdvals(projection @ build_orthonormal_map(products, indices))
        coefs = estimate.parameters[indices]
        square_sum = max(coefs @ products[np.ix_(indices, indices)] @ coefs, 1e-300)
        observed = np.sum((projection[:, indices] @ coefs) ** 2) / square_sum
        records.append((cosines.max(initial=0) ** 2, observed))
    labels = pd.Index([component.label for component in spec.components], name="term")
    return pd.DataFrame(records, labels, ["worst", "observed"], float).clip(0, 1)

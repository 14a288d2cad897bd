"""Square roots of positive semidefinite matrices, in NumPy."""

import numpy as np


def compute_matrix_root(matrix: np.ndarray, symmetric: bool = False) -> np.ndarray:
    """Return R with RR' = `matrix` = VΛV', which may be singular: V√Λ, or V√ΛV' if `symmetric`."""
    values, vectors = np.linalg.eigh(matrix)
    root = vectors * np.sqrt(values.clip(0))
    return root @ vectors.T if symmetric else root

"""Covariances, degrees of freedom and tests of fitted coefficients, on NumPy or JAX arrays."""

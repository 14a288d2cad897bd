"""Simulation studies and cross-validation: how well an estimator performs."""

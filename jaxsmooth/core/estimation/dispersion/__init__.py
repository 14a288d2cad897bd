"""Solvers for errors whose log standard deviation has a linear predictor."""

"""Covariance structures of random effects and residuals."""

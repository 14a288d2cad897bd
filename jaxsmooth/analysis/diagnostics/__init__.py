"""Goodness of fit, residual autocorrelation and concurvity."""

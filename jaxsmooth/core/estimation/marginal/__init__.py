"""Maximum likelihood with the random effects integrated out, by Laplace's method or quadrature."""

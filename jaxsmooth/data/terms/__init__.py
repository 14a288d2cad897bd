"""The columns of parametric terms and subject curves."""

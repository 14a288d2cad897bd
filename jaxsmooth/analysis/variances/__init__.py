"""Random effects, variance components and their intervals."""

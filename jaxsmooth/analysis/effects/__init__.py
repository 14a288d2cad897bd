"""Marginal means, contrasts and posterior draws."""

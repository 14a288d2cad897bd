"""Bootstraps, jackknives and simulations: many refits of one model."""

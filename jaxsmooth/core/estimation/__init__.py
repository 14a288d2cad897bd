"""Criteria, the search for λ and θ, and the fitting driver."""

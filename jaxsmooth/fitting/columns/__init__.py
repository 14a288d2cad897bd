"""Learning a model's columns from data: bases, constraints, random terms and series."""

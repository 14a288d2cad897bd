"""Learning a model's columns from data, and running the compiled fits."""

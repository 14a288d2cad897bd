"""Linear algebra, derivative rules, optimizers and distributions."""

"""The bases of smooth terms: the `Basis` interface, one module per basis, and their registry."""

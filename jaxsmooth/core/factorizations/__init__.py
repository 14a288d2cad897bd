"""Factorizations of A = C'WC + S, one `Factorization` a module, and the selector."""

"""Scalar phi^4 fields on a chain or a periodic lattice."""

"""Loops that numba compiles, for fields on a CPU. Only formulas.py is quick to import."""

LONGEST_RUN = 32  # sites. What a loop keeps for that many stays in the fastest cache

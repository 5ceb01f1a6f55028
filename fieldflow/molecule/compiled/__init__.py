"""Energies and dynamics in numba, which compiles them anew whenever a file here changes."""

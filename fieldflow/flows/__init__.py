"""Bijections and base distributions, and the files that flows are stored in."""

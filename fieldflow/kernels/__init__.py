"""Markov kernels that move many chains at once."""

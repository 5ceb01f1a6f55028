"""Adaptive flow-MCMC training."""

"""Neural importance sampling, flow-MCMC, NeuTra-MCMC and MCMC with no flow."""

"""Kernels of the Gibbs sampler for HMMs. A sweep draws the state path, and then each parameter given that path."""

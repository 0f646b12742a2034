"""Maximum-likelihood estimation of state-space models with Gaussian noise."""

"""State-space models with a continuous state, and the validation of their matrices and `params`."""

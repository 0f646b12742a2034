"""Parameter estimation for every model type: EM, the search over starts, model selection and standard errors."""

"""The parameter system that all models share: constraints, fixed masks, priors and unconstrained vectors."""

"""The posterior distribution of the parameters, by Markov chain Monte Carlo."""

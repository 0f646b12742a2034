"""Row-by-row inference over a list of edges: semi-Markov chains, sparse matrices, final weights and n-best paths."""

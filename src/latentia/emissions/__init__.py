"""Observation distributions, one family per module. `protocols` declares their roles; `base` implements them."""

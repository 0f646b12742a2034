"""Inference for hidden Markov models: engines, results, forecasts, simulation and streams."""

"""Summaries, plots and HTML reports. `registry` declares what a model family implements to appear in them."""

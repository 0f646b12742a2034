"""The compiled half of the Gaussian filters, which takes arrays and knows no model."""

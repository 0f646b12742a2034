"""Input and output: data sources, partitioned data and saved files."""

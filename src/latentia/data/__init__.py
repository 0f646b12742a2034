"""Validation and conversion of in-memory data.

An array, list, mapping or dataframe becomes a `Table`. `assignment.assign_roles` turns that into the
`SequenceDataset` that models read, and `PackedBatch` lays out its rows for the kernels.
"""

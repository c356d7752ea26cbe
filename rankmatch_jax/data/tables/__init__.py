"""Converts a user's table to a `Dataset`.

`loaders` parses a file into a `Table`, `schema_inference` assigns a role to each column, and
`dataset_builder` reads the samples according to that `TableSchema`.
"""

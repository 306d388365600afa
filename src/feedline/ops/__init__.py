"""The general steps of a pipeline, one concept a file."""

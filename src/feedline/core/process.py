"""What a step may assume about the process that runs it."""

owns_generators = False
"""The process runs one task at a time and nothing else, so a step may seed the global generators."""

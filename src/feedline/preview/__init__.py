"""Looking at a pipeline: its steps, its first rows, its schema and its classes."""

"""Shows a pipeline to a person: its steps, its first rows, its schema and its classes."""

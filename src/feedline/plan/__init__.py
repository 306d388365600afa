"""Logical operations, their properties, the passes over them, and physical operators."""

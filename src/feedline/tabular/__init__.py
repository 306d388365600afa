"""Encoders for columns of numbers and categories, and the conversions that trees use too."""

"""`sample` and `round_robin`."""

"""What decides the order of rows: the hash, and the constants of each version."""

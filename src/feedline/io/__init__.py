"""Bytes from stores, and records from formats."""

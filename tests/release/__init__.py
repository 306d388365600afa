"""What release 0.1.0 did, pinned through the public API alone. See `README.md` here."""

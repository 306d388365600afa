"""`decode_audio`."""

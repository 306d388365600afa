"""`decode_image`."""

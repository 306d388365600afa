"""`decode_image`: decodes images, and moves their masks and boxes with them."""

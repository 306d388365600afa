"""Reading files: `stores` gets bytes from disks and servers, and `formats` makes rows of them."""

"""`decode_audio`: decodes sound files, and seeks in them where that is exact."""

"""Video: containers and codecs by PyAV."""

"""`decode_video`: chooses the frames of a clip, and decodes them with PyAV."""

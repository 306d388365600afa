"""The steps that fetch and decode images, sounds, videos and other files."""

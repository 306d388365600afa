"""Where feedline meets trainers and cluster engines. Each module imports its own library."""

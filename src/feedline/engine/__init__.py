"""Planning, fusing, executors and the memory budget."""

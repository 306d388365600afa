"""Starting and supervising workers on Ray and Spark."""

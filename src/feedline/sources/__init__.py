"""Where rows come from: files and Python objects."""

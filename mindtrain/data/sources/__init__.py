"""Where the data comes from: local files, URLs, the hub, or the built-in sample."""

"""Foreign files as model sources. No code in them is ever run."""

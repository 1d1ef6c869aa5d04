"""From users' files to rows of tokens."""

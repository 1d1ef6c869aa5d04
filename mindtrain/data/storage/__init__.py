"""The cache, and the token shards in it."""

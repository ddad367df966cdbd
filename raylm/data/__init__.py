"""From the user's files to rows of tokens: read, tokenize, pack into shards, serve."""

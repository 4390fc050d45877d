"""mergekit's files, translated into our own merges and recipes."""

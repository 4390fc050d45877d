"""Translates mergekit's configs into evomerge's merges and recipes."""

"""Answering token-level requests with stock transformers modules."""

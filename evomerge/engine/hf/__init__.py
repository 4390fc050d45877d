"""Implements the transformers backend, which runs whole models and so supports any causal architecture."""

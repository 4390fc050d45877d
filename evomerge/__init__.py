"""Evolutionary merging of language models."""

"""Runs merged models on token-level log-likelihood and generation requests, using transformers' modules."""

"""Turns a user's own data files into lm-eval tasks."""

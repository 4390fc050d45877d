"""A user's own files as lm-eval tasks."""

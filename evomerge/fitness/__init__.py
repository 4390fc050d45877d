"""lm-eval tasks to requests, and answers to scores."""

"""Turns lm-eval tasks into engine requests, and the engine's responses into scores."""

"""Spaces, optimisers, stages, the verdict and the run folder."""

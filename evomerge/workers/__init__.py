"""Engines in long-lived processes, on one machine or a Ray cluster."""

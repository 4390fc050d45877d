"""Manages the run folder and the output of a search: progress, the result, the report and the model card."""

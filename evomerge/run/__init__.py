"""The run folder, and all that a search shows: progress, the result, the report and the model card."""

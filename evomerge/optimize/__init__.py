"""The search: its pipeline, phases, spaces and optimisers."""

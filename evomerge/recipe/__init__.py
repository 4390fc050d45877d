"""The recipe file."""

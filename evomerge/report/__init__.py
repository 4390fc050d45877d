"""What the user sees of a search."""

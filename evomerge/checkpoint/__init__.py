"""Reading sources and writing checkpoints."""

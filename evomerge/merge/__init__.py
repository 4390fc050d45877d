"""A merge as a value, and the one way from that value to tensors."""

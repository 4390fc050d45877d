"""Describes a merge as a graph of lazy tensors, and computes the merged weights from it."""

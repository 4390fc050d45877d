"""Implements the native backend, which runs transformers' own layers one at a time over prefix trees."""

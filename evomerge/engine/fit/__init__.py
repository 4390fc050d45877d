"""Fits low-rank corrections of a blend to its teachers, on either backend."""

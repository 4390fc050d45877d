"""Reads YAML files and validates them into settings, reporting each error with its line."""

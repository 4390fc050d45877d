"""Defines and loads recipes, the YAML files that describe a search."""

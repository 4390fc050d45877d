"""Implements the commands, each in a module that combines the other packages."""

"""Runs the command line as `python -m evomerge`."""

from evomerge.cli import main

main()

"""One module for each command, which puts the other packages together for it."""

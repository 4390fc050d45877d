"""The commands as functions. Each has its own module, so that `apply` need not import what only a search uses."""

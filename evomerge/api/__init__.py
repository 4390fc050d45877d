"""The parts below, put together for each command. Each has its own module, so that none imports more than it uses."""

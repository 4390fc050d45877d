"""From a YAML file to checked settings, or to all its faults with their lines."""

"""Reading YAML, and validating it into settings or into faults with their lines."""

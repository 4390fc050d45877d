"""The phases of a stage. Each takes a `StageState` and returns the next."""

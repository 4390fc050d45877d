"""Where requests are answered: the result cache, sharding, and the executors."""

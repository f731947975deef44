"""The processes that load: how they start, serve, die and are replaced."""

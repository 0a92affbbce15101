"""A built network as a file of data."""

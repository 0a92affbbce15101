"""Each pass takes a function and returns a new one."""

"""Declaring plugins, compiling them to the C ABI, and finding and calling them."""

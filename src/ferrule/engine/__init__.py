"""The embedded engine: networks of plugins, built into plans and run through the C ABI."""

"""Running and timing a model for a command."""

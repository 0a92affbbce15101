"""What an author writes in a plugin class, and reading it."""

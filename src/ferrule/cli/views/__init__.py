"""`ferrule inspect` for each kind of file: `describe` makes data, and `show` prints it."""

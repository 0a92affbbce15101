"""The functions that `T` and `T.cuda` offer."""

"""A tile kernel between parsing and lowering: its operations, and what is known of them."""

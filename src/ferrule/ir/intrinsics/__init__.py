"""Every operation of the IR, each defined once."""

"""From a plugin class to the programs of each variant."""

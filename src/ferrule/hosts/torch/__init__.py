"""The PyTorch adapter. Users import it as `ferrule.torch`."""

"""What an operator tells PyTorch about itself: shapes, autocast, gradients and tracing."""

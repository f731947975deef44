"""How datasets reach the workers, and batches the training loop."""

"""From indices to batches: what a worker, or the training process itself, does with a task."""

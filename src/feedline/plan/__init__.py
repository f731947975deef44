"""From a sampler to each epoch's batches of indices, and the place reached in them."""

"""`device=`: takes batches to a device, in the training process alone.

`fields` finds the tensors in a batch, `moves` moves them plainly, `prefetch` overlaps the copies
with the training step, and `cuda` holds the calls that this makes.
"""

"""`device=`: takes batches to a device, in the training process alone.

`stages` chooses the means: `moves` moves tensors plainly, `prefetch` overlaps the copies
with the training step, and `cuda` holds the calls that this makes.
"""

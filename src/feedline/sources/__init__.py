"""Datasets that read whole batches: arrays, files and pictures."""

"""Columns: one field of all samples, for each way in which it can lie in memory or in files.

A new format starts from the nearest of these:

    FlatColumn         raw arrays at known offsets in files
    CompressedColumn   chunks at known offsets, which a function decodes
    ChunkedColumn      chunks that a library reads and decodes
    Column             anything else. For rows of unequal shape, see `npy/columns.py`.
"""

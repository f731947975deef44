"""Drives a loader's epochs: takes tasks from the plan, has them loaded, and delivers the batches.

Each lifetime has one owner. Calls go down this list, and results come back up it:

    Engine      a loader: its progress, its stats, and what its epochs have learned
    Iterator    what the loop holds: hands out the batches that are ready
    Epoch       one pass: the fill loop, with a `Dispatch` that says who gets which task
    Session     one set of workers: a `Pool`, and the `Window` of batches in flight

All of it runs inside `iter()` and `next()`, on the caller's thread: a thread of ours would take
the GIL from the training step. Nothing refers to its owner, so dropping an iterator frees its
workers at once.
"""

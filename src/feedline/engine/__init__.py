"""Drives an epoch: takes batches from the plan, has them loaded, and delivers them in order.

    sampler -> plan.Order -> Feed -> Line -> workers.Pool -> fetch.Fetcher
                              ^        |                          |
    loop <- Iterator <- Stage +- inbox <------- transport <-------+

All of it runs inside `iter()` and `next()`, on the caller's thread: a thread of ours would take
the GIL from the training step. Objects refer only to the right, so dropping an iterator frees its
workers at once.
"""

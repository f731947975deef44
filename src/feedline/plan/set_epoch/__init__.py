"""Calls `set_epoch` on samplers and datasets for the user, until the user does.

caller.py       one epoch's calls, to all of a loader's samplers and datasets
target.py       one such object and its history, and the replay of the calls in kept workers
attributes.py   where an object keeps its epoch, which is how the user's own call shows
"""

"""Generators that live in another module of the user's."""

import functools
import random

import numpy as np
import torch

generator = np.random.default_rng(0)
registry = {"noise": [random.Random(0)]}
made_late = None


class Settings:
    class Noise:
        generator = torch.Generator()


def noise():
    return generator.random()


@functools.cache
def cached_generator():
    return np.random.RandomState(0)


def late_generator():
    global made_late
    if made_late is None:
        made_late = np.random.default_rng(0)
    return made_late


def forget():
    global made_late
    made_late = None
    cached_generator.cache_clear()

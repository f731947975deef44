"""Feedline inside other people's code: torch's own loaders, whole scripts, and frameworks.

    install.py      `feedline.install()`
    frameworks.py   applies the adapters, `for_*.py`, each of which lists its framework's patches
    drivers.py      finds the engine of any loader, as the `Driver` that the adapters use
    patching.py     replaces other people's functions

Imports go down this list. The loader imports none of them.
"""

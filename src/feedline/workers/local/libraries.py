"""The libraries that may be imported once, ahead of the workers of many epochs.

They are listed by name, because any other installed package may be the user's own, read a file
or start a thread as it is imported, or hold a generator that all forks would then repeat.
"""

from __future__ import annotations

import contextlib
import importlib
import itertools
import os
import sys
import warnings

# Each may import those before it, but none after it.
_LIBRARIES = (
    *("PIL", "cv2", "simplejpeg", "h5py", "imagecodecs", "pyarrow", "pandas", "scipy"),
    *("matplotlib", "skimage", "sklearn", "torchvision", "torchaudio", "datasets", "timm"),
    *("transformers", "torchmetrics", "lightning", "pytorch_lightning", "torch_geometric"),
)
# The generators that they, torch and NumPy seed from the system's entropy as they are imported.
_GENERATORS = {
    "torch": "default_generator",
    "numpy.random.mtrand": "_rand",
    "sympy.core.random": "rng",
    "datasets.fingerprint": "fingerprint_rng",
}
# With this set, `torch.cuda.is_available()` leaves CUDA usable in forks.
_CUDA_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"


def _is_installed(name: str) -> bool:
    """False if the user's own module, such as a datasets.py, stands in a library's place."""
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return name not in sys.modules or "site-packages" in file or "dist-packages" in file


def imported() -> list[str]:
    """The modules of these libraries that this process has imported."""
    libraries = set(itertools.takewhile(_is_installed, _LIBRARIES))
    return [name for name in list(sys.modules) if name.partition(".")[0] in libraries]


def preload(modules: list[str]) -> None:
    users_choice = _CUDA_CHECK in os.environ
    os.environ.setdefault(_CUDA_CHECK, "1")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The workers that imported them first have shown these.
        for name in modules:
            with contextlib.suppress(Exception):  # A worker that needs it will report the error.
                importlib.import_module(name)
    if not users_choice:
        del os.environ[_CUDA_CHECK]


def reseed() -> None:
    """Give the libraries' generators new entropy, as an import in this process would have."""
    for module, name in _GENERATORS.items():
        if (generator := getattr(sys.modules.get(module), name, None)) is not None:
            generator.seed()

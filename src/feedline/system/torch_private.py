"""Every use of torch's private names, any of which a later torch may lack.

Most are shortcuts, and have a slower way here. Without an essential one, loaders run on torch's own
iterator.
"""

from __future__ import annotations

import functools
import pkgutil
import warnings
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import DataLoader

#: By name, whether each is essential, and whether this torch has it.
looked_up: dict[str, tuple[bool, bool]] = {}


def _find(name: str, is_essential: bool = False) -> Any:
    """What "module:attribute" names, or None if there is no such thing."""
    try:
        found, exists = pkgutil.resolve_name(name), True
    except (ImportError, AttributeError):
        found, exists = None, False
    looked_up[name] = is_essential, exists
    return found


_UTILS, _LOADER = "torch.utils.data._utils", "torch.utils.data.dataloader"

if TYPE_CHECKING:
    from torch.utils.data.dataloader import _BaseDataLoaderIter

    BaseIterator = _BaseDataLoaderIter
else:
    BaseIterator = _find(f"{_LOADER}:_BaseDataLoaderIter", is_essential=True) or object
_find(f"{_LOADER}:_BaseDataLoaderIter._reset", is_essential=True)  # torch calls ours by this name.
stock_iterator: Callable[[DataLoader[Any]], BaseIterator] = _find(
    f"{_LOADER}:DataLoader._get_iterator", is_essential=True
)
numpy_worker_seed: Callable[[int, int], list[int]] = _find(
    f"{_UTILS}.worker:_generate_state", is_essential=True
)
_find(f"{_UTILS}.worker:_worker_info", is_essential=True)
_WorkerInfo = _find(f"{_UTILS}.worker:WorkerInfo", is_essential=True)
_worker = _find(f"{_UTILS}.worker:")
pin: Callable[[Any], Any] = _find(f"{_UTILS}.pin_memory:pin_memory", is_essential=True)
_ExceptionWrapper = _find("torch._utils:ExceptionWrapper", is_essential=True)

#: The essential names that this torch lacks.
LACKING = [name for name, found in looked_up.items() if found == (True, False)]


@functools.cache
def warn_of_lacking_names() -> None:
    if LACKING:
        warnings.warn(
            f"torch {torch.__version__} lacks {LACKING[0]}, so loaders run on torch's own "
            "iterator, at its speed, and state_dict() is empty. Upgrade Feedline, or use a torch "
            "that its docs name.",
            RuntimeWarning,
            stacklevel=2,
        )


profiler_running: Callable[[], bool] = _find("torch._C:_autograd._profiler_enabled") or bool

# Not a copy of the live map, which an earlier import may have changed.
STOCK_COLLATE_FNS = tuple(
    _find(f"{_UTILS}.collate:collate_{kind}_fn")
    for kind in ("tensor", "numpy_array", "numpy_scalar", "float", "int", "str", "str")
)
collate_with_map: Callable[..., Any] = _find(f"{_UTILS}.collate:collate")
#: If it is empty, `default_collate` is not known to be stock, and so does all collation itself.
collate_fn_map: dict[Any, Callable[..., Any]] = _find(f"{_UTILS}.collate:default_collate_fn_map")
if None in (*STOCK_COLLATE_FNS, collate_with_map, collate_fn_map):
    collate_fn_map = {}


def index_sampler(loader: DataLoader[Any]) -> Iterable[Any]:
    """The batch sampler, or the sampler if the loader does not batch, unless overridden."""
    usual = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    return getattr(loader, "_index_sampler", usual)


def reported_stream_length(loader: DataLoader[Any]) -> int | None:
    """What an iterable dataset said when `len(loader)` was last called."""
    return getattr(loader, "_IterableDataset_len_called", None)


def forget_persistent_iterator(loader: DataLoader[Any]) -> None:
    loader._iterator = None


_FETCHERS = [_find(f"{_UTILS}.fetch:_{kind}DatasetFetcher") for kind in ("Map", "Iterable")]


def wrap_fetches(around: Callable[..., Any]) -> bool:
    """Make each fetch of torch's loaders a call of `around(fetch, fetcher, indices)`, if we can."""
    if not all(hasattr(kind, "fetch") for kind in _FETCHERS):
        return False
    for kind in _FETCHERS:
        kind.fetch = lambda fetcher, indices, fetch=kind.fetch: around(fetch, fetcher, indices)
    return True


def set_worker_info(
    worker_id: int,
    num_workers: int,
    seed: int,
    dataset: Any,
    on_read: Callable[[str, Any], Any] = lambda name, value: value,
) -> None:
    """`on_read` gets the name and the value of each field that is read, and returns the value."""

    class WorkerInfo(_WorkerInfo):  # type: ignore[misc, valid-type]
        def __getattribute__(self, name: str) -> Any:
            value = super().__getattribute__(name)
            return on_read(name, value) if name in ("id", "num_workers", "seed") else value

        def __reduce__(self) -> Any:
            fields: Any = {"id": self.id, "num_workers": self.num_workers, "seed": self.seed}
            return functools.partial(_WorkerInfo, **fields, dataset=self.dataset), ()

    _worker._worker_info = WorkerInfo(
        id=worker_id, num_workers=num_workers, seed=seed, dataset=dataset
    )


_default_store = _find("torch:distributed.distributed_c10d._get_default_store")


def process_group_store() -> Any:
    """The key-value store that the ranks share, which needs no collective call. Or None."""
    if (group := torch.distributed.group.WORLD) is None:
        return None
    return _default_store() if _default_store else group.get_group_store()


def collectives_so_far() -> int:
    """How many calls the default process group has made, or 0 if its backend does not count."""
    try:
        return int(torch.distributed.group.WORLD._get_sequence_number_for_group())  # type: ignore[union-attr]
    except (RuntimeError, AttributeError):
        return 0


def clear_worker_info() -> None:
    _worker._worker_info = None


_stock_new_shared = _find("torch:UntypedStorage._new_shared")


def replace_shared_storages(allocate: Callable[[int], torch.UntypedStorage | None]) -> None:
    """In a worker, collate functions ask for /dev/shm to save torch's transport a copy."""

    def new_shared(size: int, *, device: Any = "cpu") -> Any:
        storage = allocate(size) if torch.device(device).type == "cpu" else None
        return _stock_new_shared(size, device=device) if storage is None else storage

    torch.UntypedStorage._new_shared = staticmethod(new_shared)  # type: ignore[method-assign]


def raise_as_torch_does(kind: type[BaseException], trace: str, where: str) -> None:
    """Raise a new `kind` whose text holds a worker's traceback, or else a `RuntimeError`."""
    wrapper = _ExceptionWrapper.__new__(_ExceptionWrapper)
    wrapper.exc_type, wrapper.exc_msg, wrapper.where = kind, trace, where
    wrapper.reraise()


rebuild_sparse: Callable[..., torch.Tensor] = _find("torch._utils:_rebuild_sparse_tensor")


def rebuild_sparse_unlisted(*arguments: Any) -> torch.Tensor:
    """torch's own keeps each tensor in a list, which only `torch.load` empties."""
    tensor = rebuild_sparse(*arguments)
    listed = getattr(torch._utils, "_sparse_tensors_to_validate", None)
    if listed is None:  # From torch 2.15 on, each thread has its own.
        listed = getattr(torch._utils, "_get_sparse_tensors_to_validate", list)()
    listed[:] = [other for other in listed if other is not tensor]
    return tensor


def untyped(storage: torch.TypedStorage) -> torch.UntypedStorage:
    """Like `storage.untyped()`, without the deprecation warning."""
    result: torch.UntypedStorage | None = getattr(storage, "_untyped_storage", None)
    return storage.untyped() if result is None else result


def typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    try:
        return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)
    except TypeError:
        return torch.TypedStorage(wrap_storage=storage, dtype=dtype)


def writes_to(tensor: torch.Tensor) -> int:
    """A count that each edit in place raises."""
    return 0 if tensor.is_inference() else getattr(tensor, "_version", 0)

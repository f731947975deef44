"""Every use of torch's private names. Tests hold each against the installed version."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._utils import ExceptionWrapper
from torch.utils.data import DataLoader
from torch.utils.data._utils import collate as _collate
from torch.utils.data._utils import fetch as _fetch
from torch.utils.data._utils import pin_memory as _pin_memory
from torch.utils.data._utils import worker as _worker
from torch.utils.data.dataloader import _BaseDataLoaderIter

BaseIterator = _BaseDataLoaderIter
collate_fn_map: dict[Any, Callable[..., Any]] = _collate.default_collate_fn_map
collate_with_map: Callable[..., Any] = _collate.collate
profiler_running: Callable[[], bool] = torch._C._autograd._profiler_enabled

# Not a copy of the live map, which an earlier import may have changed.
STOCK_COLLATE_FNS = (
    _collate.collate_tensor_fn,
    _collate.collate_numpy_array_fn,
    _collate.collate_numpy_scalar_fn,
    _collate.collate_float_fn,
    _collate.collate_int_fn,
    _collate.collate_str_fn,
    _collate.collate_str_fn,
)


def index_sampler(loader: DataLoader[Any]) -> Iterable[Any]:
    """The batch sampler, or the sampler if the loader does not batch."""
    sampler: Iterable[Any] = loader._index_sampler
    return sampler


def reported_stream_length(loader: DataLoader[Any]) -> int | None:
    """What an iterable dataset said when `len(loader)` was last called."""
    return loader._IterableDataset_len_called


def stock_iterator(loader: DataLoader[Any]) -> BaseIterator:
    return _stock_get_iterator(loader)


_stock_get_iterator = DataLoader._get_iterator


def forget_persistent_iterator(loader: DataLoader[Any]) -> None:
    loader._iterator = None


def wrap_fetches(around: Callable[..., Any]) -> None:
    """Make each fetch of torch's loaders a call of `around(fetch, fetcher, indices)`."""
    kind: Any
    for kind in (_fetch._MapDatasetFetcher, _fetch._IterableDatasetFetcher):
        kind.fetch = lambda fetcher, indices, fetch=kind.fetch: around(fetch, fetcher, indices)


def numpy_worker_seed(base_seed: int, worker_id: int) -> list[int]:
    seed: list[int] = _worker._generate_state(base_seed, worker_id)
    return seed


def set_worker_info(
    worker_id: int,
    num_workers: int,
    seed: int,
    dataset: Any,
    on_read: Callable[[str, Any], Any] = lambda name, value: value,
) -> None:
    """`on_read` gets the name and the value of each field that is read, and returns the value."""

    class WorkerInfo(_worker.WorkerInfo):
        def __getattribute__(self, name: str) -> Any:
            value = super().__getattribute__(name)
            return on_read(name, value) if name in ("id", "num_workers", "seed") else value

        def __reduce__(self) -> Any:
            fields: Any = {"id": self.id, "num_workers": self.num_workers, "seed": self.seed}
            return functools.partial(_worker.WorkerInfo, **fields, dataset=self.dataset), ()

    _worker._worker_info = WorkerInfo(
        id=worker_id, num_workers=num_workers, seed=seed, dataset=dataset
    )


def process_group_store() -> Any:
    """The key-value store that the ranks share, which needs no collective call. Or None."""
    group = torch.distributed.group.WORLD
    return None if group is None else torch.distributed.distributed_c10d._get_default_store()


def collectives_so_far() -> int:
    """How many calls the default process group has made, or 0 if its backend does not count."""
    try:
        return int(torch.distributed.group.WORLD._get_sequence_number_for_group())  # type: ignore[union-attr]
    except RuntimeError:
        return 0


def clear_worker_info() -> None:
    _worker._worker_info = None


_stock_new_shared: Callable[..., Any] = torch.UntypedStorage._new_shared


def replace_shared_storages(allocate: Callable[[int], torch.UntypedStorage | None]) -> None:
    """In a worker, collate functions ask for /dev/shm to save torch's transport a copy."""

    def new_shared(size: int, *, device: Any = "cpu") -> Any:
        storage = allocate(size) if torch.device(device).type == "cpu" else None
        return _stock_new_shared(size, device=device) if storage is None else storage

    torch.UntypedStorage._new_shared = staticmethod(new_shared)  # type: ignore[method-assign]


def pin(batch: Any) -> Any:
    return _pin_memory.pin_memory(batch)


def raise_as_torch_does(kind: type[BaseException], trace: str, where: str) -> None:
    """Raise a new `kind` whose text holds a worker's traceback, or else a `RuntimeError`."""
    wrapper = ExceptionWrapper.__new__(ExceptionWrapper)
    wrapper.exc_type, wrapper.exc_msg, wrapper.where = kind, trace, where
    wrapper.reraise()


rebuild_sparse: Callable[..., torch.Tensor] = torch._utils._rebuild_sparse_tensor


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
    result: torch.UntypedStorage = storage._untyped_storage
    return result


def typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def writes_to(tensor: torch.Tensor) -> int:
    """A count that each edit in place raises."""
    return 0 if tensor.is_inference() else getattr(tensor, "_version", 0)

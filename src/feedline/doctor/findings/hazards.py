"""What spoils the data or exhausts the memory."""

from __future__ import annotations

from collections.abc import Iterator

from feedline.doctor import memory
from feedline.doctor.evidence import Evidence
from feedline.doctor.loader_spec import Setting
from feedline.doctor.results import Finding
from feedline.reporting.display import counted
from feedline.reporting.sizes import format_bytes
from feedline.system import host

_BIG_LIST_BYTES = 20_000_000


def repeated_stream(evidence: Evidence) -> Iterator[Finding]:
    if evidence.repeats_with(evidence.spec.setting).stream:
        remedy = (
            "In __iter__, take a share by info = torch.utils.data.get_worker_info(), such as "
            "files[info.id::info.num_workers], or use num_workers=1."
        )
        if not evidence.repeats_with(Setting("feedline", 2)).stream:
            remedy += " Or change the import: feedline.DataLoader delivers this stream once."
        yield Finding(
            "repeated-stream",
            "every worker yields the whole stream",
            f"Two workers gave the same samples, so each comes {evidence.own_workers} times.",
            remedy,
            harmful=True,
        )


def repeated_draws(evidence: Evidence) -> Iterator[Finding]:
    if names := evidence.repeats_with(evidence.spec.setting).generators:
        remedy = "Seed it in each worker from torch.utils.data.get_worker_info().seed"
        if not evidence.spec.is_stream:
            remedy += ", or give feedline.DataLoader a seed=, which seeds it for each sample"
        remedy += ". Or draw from feedline.rng() instead."
        if not evidence.repeats_with(Setting("feedline", 2)).generators:
            remedy += " Or change the import: feedline.DataLoader seeds it for each worker."
        yield Finding(
            "repeated-draws",
            "random draws repeat across workers",
            f"Every worker starts {' and '.join(names)} from the same state, so all draw the same "
            "numbers, and each new set of workers draws them again.",
            remedy,
            harmful=True,
        )


def memory_in_flight(evidence: Evidence) -> Iterator[Finding]:
    spec, batch_bytes = evidence.spec, evidence.profile.batch_size * evidence.profile.sample_bytes
    count = memory.batches_in_flight(spec, spec.setting, batch_bytes)
    room, limit = memory.room_for_batches(spec.setting)
    remedy = (
        f'Use feedline.DataLoader(..., memory_limit="{format_bytes(host.free_memory() / 4)}"), '
        "which bounds the batches in flight by their bytes and needs no /dev/shm, or lower "
        "prefetch_factor."
    )
    if 3 * batch_bytes > host.free_memory():
        remedy = "Lower batch_size, or send compact types such as uint8 and convert in the step."
    if count * batch_bytes > room:
        yield Finding(
            "memory-in-flight",
            "the batches in flight will not fit in memory",
            f"{count} batches of {format_bytes(batch_bytes)} exist at once, which is "
            f"{format_bytes(count * batch_bytes)}, and the {limit} is {format_bytes(room)}.",
            remedy,
            harmful=True,
        )


def big_list(evidence: Evidence) -> Iterator[Finding]:
    workers, lists = evidence.own_workers, evidence.profile.big_lists
    weight = sum(big.bytes for big in lists)
    if workers and weight > _BIG_LIST_BYTES:
        yield Finding(
            "big-list",
            "worker memory grows through a big Python list",
            f"{lists[0].name} holds {counted(lists[0].items, 'item')}. Reading one writes its "
            f"reference count, so each worker comes to own a copy: about {format_bytes(weight)}, "
            f"and {format_bytes(weight * workers)} for {counted(workers, 'worker')}.",
            "Keep it in a feedline.PackedList, or in a NumPy array of numbers or bytes.",
            harmful=weight * workers > host.free_memory() / 2,
        )


RULES = (repeated_stream, repeated_draws, memory_in_flight, big_list)

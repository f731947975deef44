"""What the doctor's tests share."""

import inspect
import time

import torch

import feedline

SECONDS = 2.5


class Numbers(torch.utils.data.Dataset):
    def __init__(self, length=100_000):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.full((4,), float(index)), index


def compute(seconds):
    """Use so much CPU time, however busy the machine is."""
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        sum(range(200))


def diagnose(dataset, step=None, *, seconds=SECONDS, batch_size=4, **arguments):
    """The report on torch's loader over this dataset."""
    loader = torch.utils.data.DataLoader(dataset, batch_size, **arguments)
    return feedline.diagnose(loader, step, seconds=seconds)


def finding(report, kind):
    found = {finding.kind: finding for finding in report.findings}
    assert kind in found, str(report)
    return found[kind]


def kinds(report):
    return {finding.kind for finding in report.findings}


def place_of(function, text):
    """How the place of the function's line that holds `text` ends."""
    lines, first = inspect.getsourcelines(function)
    (number,) = [number for number, line in enumerate(lines, first) if text in line]
    return f"{inspect.getfile(function).rpartition('/')[2]}:{number}"

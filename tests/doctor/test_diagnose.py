"""Diagnosing changes nothing, ends in time, and reports users' text as text."""

import glob
import html.parser
import io
import json
import random
import shutil
import threading
import time

import numpy as np
import psutil
import pytest
import rich.console
import torch

import feedline
from feedline.doctor import DiagnosisError, lab, stopwatch
from feedline.doctor.budget import Budget
from feedline.doctor.hot_lines import hottest_lines
from feedline.doctor.profilers import sample_stacks
from tests.doctor.support import Numbers, diagnose, place_of


class Stateful(Numbers):
    def __init__(self, file):
        self.length, self.reads, self.rng, self.file = 64, 0, random.Random(0), file

    def __getitem__(self, index):
        self.reads += 1
        self.file.read(1)
        return torch.tensor([index, self.rng.random(), torch.rand(()), np.random.rand()])


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        (torch.utils.data.DataLoader, {}),
        (torch.utils.data.DataLoader, {"num_workers": 1, "persistent_workers": True}),
        (feedline.DataLoader, {"num_workers": "auto"}),
    ],
)
def test_training_goes_on_as_if_there_had_been_no_diagnosis(tmp_path, kind, arguments):
    (tmp_path / "bytes").write_bytes(bytes(1000))

    def step(batch):
        torch.rand(1), np.random.rand(), random.random()

    def train(diagnosed):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        with open(tmp_path / "bytes", "rb", buffering=0) as file:
            dataset, generator = Stateful(file), torch.Generator().manual_seed(1)
            loader = kind(dataset, 8, shuffle=True, generator=generator, **arguments)
            if diagnosed:
                children = set(psutil.Process().children())
                assert feedline.diagnose(loader, step, seconds=2, steps=20).loops
                assert (dataset.reads, file.tell()) == (0, 0)
                assert set(psutil.Process().children()) <= children
                assert kind is not feedline.DataLoader or not loader.stats.batches
            return [*loader, *loader, torch.rand(1), np.random.rand(), random.random()]

    torch.testing.assert_close(train(True), train(False), rtol=0, atol=0)


def test_sampler_that_runs_only_once_is_not_used_up():
    class Named(Numbers):
        def __getitem__(self, index):
            return {"label": index}

    batches = ([n, n + 1] for n in range(5000))
    loader = torch.utils.data.DataLoader(Named(), batch_sampler=batches, num_workers=1)
    assert feedline.diagnose(loader, lambda batch: batch.pop("label"), seconds=2, steps=20).loops
    assert next(batches) == [0, 1]


class Hanging(Numbers):
    def __getitem__(self, index):
        if index == 20:
            threading.Event().wait()
        return index


class HangingInWorkers(Numbers):
    def __getitem__(self, index):
        if torch.utils.data.get_worker_info().num_workers > 1:
            threading.Event().wait()
        return index


@pytest.mark.parametrize(("dataset", "workers"), [(Hanging, 0), (HangingInWorkers, 2)])
def test_hang_ends_in_time_and_names_the_line(dataset, workers):
    children, start = set(psutil.Process().children(recursive=True)), time.perf_counter()
    with pytest.raises(DiagnosisError, match="loading hangs") as caught:
        diagnose(dataset(), num_workers=workers, seconds=1.5)
    assert time.perf_counter() - start < 5
    assert place_of(dataset.__getitem__, ".wait()") in str(caught.value)
    assert set(psutil.Process().children(recursive=True)) <= children


class Broken(Numbers):
    def __getitem__(self, index):
        raise KeyError("no such label")


class Crashing(Numbers):
    def __getitem__(self, index):
        psutil.Process().kill()


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (Broken(), r"KeyError: 'no such label' \(at .*test_diagnose.py:\d+\)$"),
        (Crashing(), "died with status -9"),
        (torch.utils.data.DataLoader(Numbers(0)), "no samples"),
        ([object()] * 100, "default_collate"),
        ("train.py", "a loader or a dataset, not str"),
        (lambda: None, "a loader or a dataset, not NoneType"),
    ],
)
def test_bad_targets(target, message):
    with pytest.raises(DiagnosisError, match=message):
        feedline.diagnose(target, seconds=1)


def test_error_in_the_step_is_the_callers_own():
    with pytest.raises(ZeroDivisionError):
        diagnose(Numbers(), lambda batch: 1 / 0)


def multiply(matrix):
    product = matrix @ matrix
    return float(np.trace(product))


@pytest.mark.parametrize(("attaches", "text"), [(True, "@"), (False, "np.trace")])
def test_each_profiler_finds_the_hot_line(monkeypatch, attaches, text):
    def read():
        multiply(np.ones((400, 400)))

    def work():
        end = time.perf_counter() + 0.4
        while time.perf_counter() < end:
            read()

    if not attaches:
        monkeypatch.setattr(shutil, "which", lambda *_, **__: "false")
    stacks, exact = sample_stacks(work)
    if attaches and not exact:
        pytest.skip("py-spy may not attach here")
    assert exact == attaches
    assert hottest_lines(stacks, read)[0].place.endswith(place_of(multiply, text))


def test_where_there_is_no_fork(monkeypatch):
    monkeypatch.setattr(lab, "START_METHOD", "spawn")

    def job():
        yield from ("first", "second")

    with lab.Lab(job, Budget(60, progress=False)) as running:
        assert [running.ask(60), running.ask(60)] == ["first", "second"]


@pytest.mark.parametrize("epoch_batches", [6, 1000])
def test_a_short_trial_tells_the_speed_of_whole_epochs(monkeypatch, epoch_batches):
    clock = [0.0]
    monkeypatch.setattr(stopwatch, "perf_counter", lambda: clock[0])

    class ThreeWorkers:
        def __iter__(self):
            clock[0] += 0.5
            for number in range(epoch_batches):
                clock[0] += 0 if number % 3 else 0.3
                yield number

    watch = stopwatch.Stopwatch(10)
    list(watch.run(ThreeWorkers(), wave=3))
    timing = watch.timing(epoch_batches, persistent=False)
    assert timing.first_batch_s == pytest.approx(0.8)
    assert timing.batch_s == pytest.approx(0.1 + 0.5 / epoch_batches, rel=0.05)


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text += data


def test_users_text_stays_text_in_every_form(tmp_path):
    folder = tmp_path / ("[red]<script>x é 数\x1b[2J " + "long name " * 12)
    folder.mkdir()
    file = folder / "data.py"
    file.write_text(
        "def load(self, index):\n    return len(glob.glob('<img src=x>[bold]*'))\n", "utf-8"
    )
    names = {"glob": glob}
    exec(compile(file.read_text(), str(file), "exec"), names)
    dataset = type("<b>[/]Set", (Numbers,), {"__getitem__": names["load"]})()
    report = diagnose(dataset, lambda batch: time.sleep(0.001), num_workers=1, seconds=2)

    terminal = rich.console.Console(file=io.StringIO(), force_terminal=True, width=40)
    terminal.print(report, soft_wrap=True)
    page = Page(report.to_html())
    for text in (str(report), terminal.file.getvalue(), page.text):
        assert f"{file}:2".replace("\x1b", r"\x1b") in text
        assert "<img src=x>[bold]*" in text
        assert "<b>[/]Set" in text
        assert "\x1b[2J" not in text
    assert str(report).splitlines()[0] == report.verdict
    assert "\x1b" not in str(report)
    assert not {"script", "img", "b", "link"} & set(page.tags)
    assert all(link.startswith("#") for link in page.links)
    assert page.tags.count("svg") >= 2
    assert {span.worker for span in report.timelines[0].spans} == {-1, 0}
    assert json.loads(report.to_json())["hot_lines"][0]["place"] == f"{file}:2"

import sys

import pytest

import feedline
from feedline.cli.run import Summary
from feedline.integrations.script import run_script
from tests.integrations.support import Noisy, python

TRAIN = """
import sys, time, torch, helper

class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 6
    def __getitem__(self, index):
        time.sleep(0.01)
        return index

def train(_=None):
    print([batch.tolist() for batch in torch.utils.data.DataLoader(Slow(), 3)])

if __name__ == "__main__":
    print(sys.argv[1:])
    torch.multiprocessing.spawn(train) if "spawn" in sys.argv else train()
    sys.exit(7)
"""


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "projét"
    folder.mkdir()
    (folder / "train.py").write_text(TRAIN)
    (folder / "helper.py").touch()
    return folder


def test_a_script_keeps_its_arguments_output_and_status(project):
    arguments = ["-m", "--num-workers", "3", "--", "a b", "--help"]
    result = python("-m", "feedline", "run", "projét/train.py", *arguments, folder=project.parent)
    assert result.returncode == 7
    assert result.stdout == f"{arguments}\n[[0, 1, 2], [3, 4, 5]]\n"
    assert "feedline: DataLoader over Slow of 6 samples" in result.stderr
    assert "matching" in result.stderr
    assert "num_workers" in result.stderr.partition("Next: ")[2]


def test_a_module_and_the_processes_that_it_spawns_run_on_the_engine(project):
    result = python(
        "-m", "feedline", "run", "--num-workers", "auto", "-m", "train", "spawn", folder=project
    )
    assert result.returncode == 7
    assert result.stdout.count("[[0, 1, 2], [3, 4, 5]]") == 1
    assert result.stderr.count("DataLoader over Slow") == 1
    assert "seeded" in result.stderr


@pytest.mark.parametrize(
    ("source", "status", "message"),
    [
        ("", 0, ""),
        ("raise SystemExit", 0, ""),
        ("raise SystemExit('no data')", 1, "no data\n"),
        ("raise KeyboardInterrupt", 130, "KeyboardInterrupt\n"),
        ("1 / 0", 1, "ZeroDivisionError: division by zero\n"),
        ("def", 1, "SyntaxError: invalid syntax\n"),
    ],
)
def test_each_ending_has_pythons_status(source, status, message, tmp_path, capsys):
    (tmp_path / "train.py").write_text(source)
    before = sys.argv[:], sys.path[:]
    assert run_script([str(tmp_path / "train.py")]) == status
    errors = capsys.readouterr().err
    assert errors.endswith(message)
    assert "runpy" not in errors
    assert (sys.argv, sys.path) == before


def test_a_missing_target_is_named(capsys):
    assert run_script(["absent.py"]) == 2
    assert run_script(["absent"], module=True) == 1
    assert capsys.readouterr().err.splitlines() == [
        "feedline: cannot open 'absent.py': no such file",
        "ImportError: No module named absent",
    ]


def test_a_loader_for_every_epoch_is_reported_once():
    summary = Summary()
    assert "no DataLoader ran" in str(summary)
    with feedline.install(on_iterate=summary.note):
        for length in (4, 4, 4, 5):
            loader = feedline.DataLoader(Noisy(length))
            list(loader), list(loader)
    assert [line for line in str(summary).splitlines() if line.startswith("feedline:")] == [
        "feedline: DataLoader over Noisy of 4 samples (the longest-running of 3)",
        "feedline: DataLoader over Noisy of 5 samples",
    ]

"""The docs' examples run, and their links and signatures are true."""

import importlib.util
import inspect
import re

import pytest

import feedline
from tests.engine.support import ROOT, run_script

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def examples(page):
    """A block fenced as `py` is a fragment that needs the reader's own files or model."""
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=name_of)
def test_examples_run_in_order(page, tmp_path):
    if page.name == "frameworks.md" and not importlib.util.find_spec("lightning"):
        pytest.skip("needs the frameworks")
    # They are written as in a notebook, with no guard for `__main__`.
    opening = "import multiprocessing; multiprocessing.set_start_method('fork')"
    output = run_script(tmp_path, "\n".join([opening, *examples(page), "print('the end')"]))
    assert output.endswith("the end\n")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{name_of(page)}: {path}#{anchor}")
    assert broken == []


@pytest.mark.parametrize("name", sorted(set(feedline.__all__) - {"DataLoader"}))
def test_the_reference_has_each_name_with_its_arguments(name):
    (arguments,) = re.findall(rf"\| \[?`{name}\((.*?)\)`", (ROOT / "docs/reference.md").read_text())
    documented = [word.partition("=")[0] for word in arguments.split(", ") if word.strip("*")]
    assert documented == list(inspect.signature(getattr(feedline, name)).parameters)


def test_the_reference_has_each_argument_that_the_loader_adds():
    ours, theirs = (inspect.signature(kind).parameters for kind in feedline.DataLoader.__mro__[:2])
    rows = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/reference.md").read_text(), re.MULTILINE)
    assert set(ours) - set(theirs) - set(rows) == set()

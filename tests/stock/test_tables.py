"""Hugging Face's `Dataset` and transformers' collators give torch's batches."""

import pickle

import datasets
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from datasets import ClassLabel, Dataset, Features, LargeList, List, Value
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, Subset

import feedline
from feedline.system import imitations
from tests.engine.support import assert_same, start_methods
from tests.stock.support import assert_matches_torch, assert_seeded_as_without_shortcuts, hidden

ROWS = 37
NUMBERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "float32", "float64"]
FORMATS = pytest.mark.parametrize("format", [None, "torch"])
WORDS = ["", "a", "naïve", "日本語", "ends in zero\0", "a longer line\n"]


def tidy_table():
    generator = np.random.default_rng(0)
    columns = {name: (generator.random(ROWS) * 127).astype(name) for name in NUMBERS}
    columns["float64"][:3] = np.nan, 1e300, -0.0
    features = {name: Value(name) for name in NUMBERS}
    for name, feature, values in [
        ("flag", Value("bool"), generator.random(ROWS) < 0.5),
        ("label", ClassLabel(3), generator.integers(0, 3, ROWS)),
        ("text", Value("string"), [WORDS[n % len(WORDS)] for n in range(ROWS)]),
        ("long text", Value("large_string"), [str(n) * n for n in range(ROWS)]),
        ("ids", List(Value("int32")), generator.integers(0, 999, (ROWS, 5)).tolist()),
        ("fixed", List(Value("float32"), 3), generator.random((ROWS, 3)).tolist()),
        ("large", LargeList(Value("float64")), generator.random((ROWS, 2)).tolist()),
    ]:
        columns[name], features[name] = values, feature
    return Dataset.from_dict(columns, Features(features))


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    """In one piece, in slices of one piece, and mapped from several files of many chunks."""
    datasets.disable_progress_bars()
    whole, folder = tidy_table(), tmp_path_factory.mktemp("table")
    sliced = datasets.concatenate_datasets([whole.select(range(11, 37)), whole.select(range(3, 9))])
    mapped = whole.map(lambda _: {}, writer_batch_size=5, cache_file_name=str(folder / "a.arrow"))
    whole.save_to_disk(folder / "saved", num_shards=3)
    return [whole, sliced, mapped, datasets.load_from_disk(folder / "saved")]


EDITS = {
    "shuffle": lambda table: table.shuffle(seed=1, keep_in_memory=True),
    "select": lambda table: table.select([*range(0, len(table), 2), 0], keep_in_memory=True),
    "slice": lambda table: table.select(range(1, len(table))),
    "filter": lambda table: table.filter(lambda row: row["int8"] != 5, keep_in_memory=True),
    "map": lambda table: table.map(lambda row: {"twice": 2 * row["int64"]}, keep_in_memory=True),
    "remove": lambda table: table.remove_columns({"uint8"} & set(table.column_names)),
}
SHOWN = [
    {"type": None},
    {"type": "torch"},
    {"type": "torch", "columns": ["ids", "flag", "int8"]},
    {"type": "torch", "columns": ["ids", "float64"], "output_all_columns": True},
    {"type": None, "columns": ["text", "int8"]},
]


def pickled(samples):
    """Each value's type and bits, so that NaN equals itself."""
    return [
        (name, type(value), pickle.dumps(value.numpy() if torch.is_tensor(value) else value))
        for sample in samples
        for name, value in sample.items()
    ]


@settings(max_examples=60)
@given(
    st.integers(0, 3),
    st.lists(st.sampled_from(list(EDITS)), max_size=3),
    st.sampled_from(SHOWN),
    st.sampled_from([None, None, pickled]),
)
def test_any_table_gives_torchs_batches(tables, number, edits, shown, collate_fn):
    table = tables[number]
    for edit in edits:
        table = EDITS[edit](table)
    path = assert_matches_torch(table.with_format(**shown), 8, collate_fn=collate_fn)
    assert path.name == ("partly fast" if collate_fn else "fast")


@FORMATS
@pytest.mark.parametrize("workers", [0, 2])
def test_containers_and_workers_in_both_modes(tables, format, workers):
    first, second = (table.with_format(format) for table in tables[2:])
    for dataset in first, Subset(first, range(5, 30)), ConcatDataset([first, second]):
        assert assert_matches_torch(dataset, 8, num_workers=workers).is_fast
    assert_seeded_as_without_shortcuts(first, hidden(first), 16, num_workers=workers)


@start_methods
def test_workers_of_every_kind(tables, method):
    table = tables[2].shuffle(seed=0).with_format("torch")
    options = {"num_workers": 1, "multiprocessing_context": method}
    assert assert_seeded_as_without_shortcuts(table, hidden(table), **options).is_fast


@FORMATS
@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ([1, 2, 3, 4, 5, 6, None, 8], "missing values"),
        ([[1, 2]] * 7 + [[1, None]], "missing values"),
        ([[[1], [2]]] * 8, "neither numbers"),
        ([{"a": 1}] * 8, "neither numbers"),
        ([b"bytes"] * 8, "binary"),
        ([[True, False]] * 8, "bool"),
        (np.arange(8, dtype=np.uint64), "uint64"),
    ],
)
def test_a_column_of_another_kind_is_named(format, values, cause):
    table = Dataset.from_dict({"odd": values, "plain": range(8)}).with_format(format)
    assert_matches_torch(table, 4)
    assert "plain path: the column 'odd'" in (text := repr(feedline.DataLoader(table)))
    assert cause in text
    assert assert_matches_torch(table.with_format(format, ["plain"])).is_fast


@FORMATS
def test_rows_of_unequal_length_are_torchs_error(format):
    table = Dataset.from_dict({"ids": [[1, 2]] * 12 + [[1]]}).with_format(format)
    with pytest.raises(RuntimeError, match="unequal size: sample 0"):
        list(feedline.DataLoader(table, 13))


def test_other_formats_and_transforms_are_left_alone(tables):
    for table in (
        tables[0].with_format("numpy", NUMBERS[:-1]),
        tables[0].with_format("torch", NUMBERS[:-1], dtype=torch.float16),
        tables[0].with_transform(lambda rows: {"x": torch.rand(len(rows["ids"]))}),
    ):
        assert assert_matches_torch(table).name == "plain"


def test_a_format_that_is_set_in_mid_epoch_takes_effect():
    def run(kind):
        table, batches = tidy_table(), []
        for step, batch in enumerate(kind(table, 1)):
            batches.append(batch)
            if step == 10:
                table.set_format("torch", ["ids"])
            elif step == 20:
                table.set_transform(lambda rows: {"x": rows["int8"]})
        return batches

    assert_same(run(feedline.DataLoader), run(torch.utils.data.DataLoader))


def test_a_library_that_has_changed_is_followed(monkeypatch):
    formatter = datasets.formatting.torch_formatter.TorchFormatter
    tensorize = formatter._tensorize
    monkeypatch.setattr(formatter, "_tensorize", lambda *given: tensorize(*given).double())
    path = assert_matches_torch(tidy_table().with_format("torch", NUMBERS))
    assert "Hugging Face's tables differed" in str(path)
    imitations.failed.clear()


def tokenizer_with(**options):
    words = tokenizers.models.WordLevel({"a": 0, "b": 1, "<pad>": 2}, unk_token="a")
    options = {"pad_token": "<pad>"} | options
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), **options
    )


def tokenised(extras, ragged=True):
    generator = np.random.default_rng(0)
    lengths = generator.integers(1, 12, ROWS) if ragged else [6] * ROWS
    ids = [generator.integers(3, 999, length).tolist() for length in lengths]
    known = {
        "attention_mask": [[token % 2 for token in row] for row in ids],
        "token_type_ids": [[1] * len(row) for row in ids],
        "special_tokens_mask": [[0] * len(row) for row in ids],
        "label": generator.integers(0, 2, ROWS),
        "labels": ids,
        "label_ids": generator.integers(0, 2, (ROWS, 3)),
        "score": generator.random(ROWS),
        "flag": generator.random(ROWS) < 0.5,
        "text": ["words"] * ROWS,
    }
    return Dataset.from_dict({name: known[name] for name in extras} | {"input_ids": ids})


EXTRAS = st.lists(
    st.sampled_from(
        [
            *("attention_mask", "token_type_ids", "special_tokens_mask"),
            *("label", "labels", "label_ids", "score", "flag", "text"),
        ]
    ),
    max_size=3,
    unique=True,
)
PADDINGS = [
    {},
    {"pad_to_multiple_of": 8},
    {"padding": "longest", "max_length": 4},
    {"padding": "max_length", "max_length": 13, "pad_to_multiple_of": 2},
    {"padding": "max_length", "max_length": 8},
    {"padding": "max_length"},
    {"padding": False},
    {"return_tensors": "np"},
]
TOKENIZERS = [
    {},
    {"padding_side": "left"},
    {"model_input_names": ["input_ids"]},
    {"model_max_length": 16},
    {"pad_token": None},
]


@settings(max_examples=150)
@given(
    EXTRAS,
    st.sampled_from(PADDINGS),
    st.sampled_from(TOKENIZERS),
    st.sampled_from([None, "torch"]),
    st.booleans(),
)
def test_any_padding_gives_torchs_batches(extras, padding, tokenizer, format, ragged):
    collator = transformers.DataCollatorWithPadding(tokenizer_with(**tokenizer), **padding)
    assert_matches_torch(tokenised(extras, ragged).with_format(format), 16, collate_fn=collator)


@settings(max_examples=60)
@given(EXTRAS, st.sampled_from([None, "torch"]), st.sampled_from(["label", "score", "flag"]))
def test_the_default_collator_gives_torchs_batches(extras, format, label):
    table = tokenised([*(name for name in extras if name != "label"), label], ragged=False)
    table = table if label == "label" else table.rename_column(label, "label")
    for collator in transformers.default_data_collator, transformers.DefaultDataCollator():
        assert_matches_torch(table.with_format(format), 16, collate_fn=collator)


@pytest.mark.parametrize("workers", [0, 2])
def test_padding_takes_the_fast_path_in_both_modes(workers):
    table = tokenised(["attention_mask", "label"]).shuffle(seed=0)
    collator = transformers.DataCollatorWithPadding(tokenizer_with())
    options = {"collate_fn": collator, "num_workers": workers}
    nested = Subset(Subset(table, range(3, 36)), [9, 2, 30, 4, 4, 17, 8])
    assert assert_matches_torch(nested, **options) == ("fast", ())
    assert assert_seeded_as_without_shortcuts(table, hidden(table), **options).is_fast


def test_a_batch_that_the_collator_must_make_itself_shows():
    collator = transformers.DataCollatorWithPadding(tokenizer_with(), return_tensors="np")
    path = assert_matches_torch(tokenised([]), collate_fn=collator)
    assert "read one by one 14 times" in str(path)


def test_a_tokenizer_that_pads_in_its_own_way_is_honoured():
    tokenizer = tokenizer_with()
    pad = tokenizer._pad
    tokenizer._pad = lambda row, **options: pad(row, **options) | {"length": len(row)}
    collator = transformers.DataCollatorWithPadding(tokenizer)
    assert "collate_fn" in str(assert_matches_torch(tokenised([]), collate_fn=collator))


def test_a_collator_that_draws_gets_the_same_draws():
    tokenizer = tokenizer_with(mask_token="b")
    collator = transformers.DataCollatorForLanguageModeling(tokenizer)
    table = tokenised(["attention_mask"])
    assert_matches_torch(table, collate_fn=collator, num_workers=2)
    assert_seeded_as_without_shortcuts(table, hidden(table), collate_fn=collator, num_workers=2)

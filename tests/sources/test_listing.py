import pytest

from feedline.sources.listing import list_files, natural_sorted, pair_by_name


def test_numbers_are_compared_by_value():
    names = ["01.npy", "1.npy", "2.npy", "10.npy", "a2_b9", "a2_b10", "a10_b1", "b", "é3"]
    assert natural_sorted(reversed(names)) == names
    assert natural_sorted(reversed(names[1:])) == names[1:]
    assert natural_sorted([]) == []


def test_listing_ignores_case_hidden_files_and_folders(tmp_path):
    (tmp_path / "inner.npy").mkdir()
    for name in ("10.npy", "2.NPY", "._2.npy", "notes.txt", "inner.npy/3.npy"):
        (tmp_path / name).touch()
    assert list_files(tmp_path, (".npy",)) == ["2.NPY", "10.npy"]
    assert list_files(tmp_path, (".npy",), recursive=True)[2:] == ["inner.npy/3.npy"]


def test_pairing_follows_stems_not_order():
    paired = pair_by_name({"x": ["a.jpg", "a.k.jpg"], "y": ["a.k.png", "a.png"]})
    assert paired == {"x": ["a.jpg", "a.k.jpg"], "y": ["a.png", "a.k.png"]}


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (["1.png"], "'y' has no partner for '2.jpg' in 'x'"),
        (["1.png", "2.png", "3.png"], "'x' has no partner for '3.png' in 'y'"),
        (["1.png", "2.png", "2.tif"], "'2.png', '2.tif' in 'y' differ only in suffix"),
    ],
)
def test_a_file_without_one_partner_is_named(y, message):
    with pytest.raises(ValueError, match=message):
        pair_by_name({"x": ["1.jpg", "2.jpg"], "y": y})

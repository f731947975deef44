"""A source that reads another dataset faster than that dataset's own `__getitem__` does."""

from typing import Any

from feedline.protocol import BatchSource


class Reader(BatchSource):
    """It has the dataset's length and samples. Subclasses add the shortcuts."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[index]

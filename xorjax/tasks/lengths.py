"""The shapes in which a study's data reaches a model. A user's code is identified and checked at these."""

import numpy as np

from xorjax.tasks.encoding import Dataset


def token_lengths(data: Dataset) -> tuple[int, ...]:
    """Lists the lengths, padding included, of the tokens in training, evaluation and decoding, shortest first."""
    lengths = {bucket.tokens.shape[1] for split in data.splits.values() for bucket in split}
    if data.layout.form == "sequence" and (data.origin.shown or len(data.splits["test"]) > 1):
        lengths.add(data.longest)
    # Running text is trained on in windows of one long row.
    return tuple(sorted({min(length, data.longest) for length in lengths}))


def source_lengths(data: Dataset) -> tuple[int, ...]:
    """Lists the lengths of what the encoder of an encoder-decoder reads, shortest first."""
    return tuple(sorted({bucket.source.shape[1] for split in data.splits.values() for bucket in split}))


def longest_trained(data: Dataset) -> int:
    """Gives the greatest length at which a gradient is taken."""
    return data.window or max(array.shape[1] for bucket in data.splits["train"] for array in bucket)


def fewest_tokens(data: Dataset) -> int:
    """Counts the tokens, without padding, of the shortest input."""
    buckets = (bucket for split in data.splits.values() for bucket in split)
    inputs = (ids for bucket in buckets for ids in bucket[:2] if ids.size and ids.dtype.kind == "i")
    return min(int(np.count_nonzero(ids, axis=1).min()) for ids in inputs)


def scored_spans(data: Dataset) -> tuple[tuple[int, int, int, int], ...]:
    """Describes the shortest example of each length that is scored.

    Each is that length, its number of tokens without padding, and the start and the end of what it asks for.
    """
    spans = {}
    for bucket in (bucket for name, split in data.splits.items() if name != "train" for bucket in split):
        counts = np.count_nonzero(bucket.tokens, axis=1)
        row = np.where(bucket.targets.any(1), counts, np.inf).argmin()
        if len(asked := np.flatnonzero(bucket.targets[row])):
            spans[bucket.tokens.shape[1]] = int(counts[row]), int(asked[0]), int(asked[-1]) + 1
    # The curves pad their validation examples to the length of their training examples.
    if "validation" in data.splits and not data.window:
        shortest = min(bucket.tokens.shape[1] for bucket in data.splits["validation"])
        trained = (bucket.tokens.shape[1] for bucket in data.splits["train"])
        spans = {length: spans[shortest] for length in trained if length > shortest and shortest in spans} | spans
    return tuple((length, *spans[length]) for length in sorted(spans))


def training_lengths(data: Dataset) -> tuple[int, ...]:
    """Lists the lengths of the tokens in training, shortest first."""
    return tuple(sorted({data.window or bucket.tokens.shape[1] for bucket in data.splits["train"]}))

"""The cells of a search, in the order in which it goes through them."""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

from xorjax.analyses.proofs.heads.proofs import prove
from xorjax.analyses.proofs.heads.scope import sizes_of
from xorjax.stats.verdicts import Proof
from xorjax.study import describing
from xorjax.study.sequences import SequenceSpec
from xorjax.study.study import Study


class Sizes(NamedTuple):
    d_model: int
    encoder_layers: int
    decoder_layers: int
    d_ff: int
    heads: int
    kv_heads: int
    d_k: int
    d_v: int


@dataclasses.dataclass(frozen=True, eq=False)
class Candidate:
    cell: SequenceSpec
    labels: Mapping[str, Any]

    @functools.cached_property
    def sizes(self) -> Sizes:
        architecture = sizes_of(self.cell)
        return Sizes(*(getattr(architecture, name) for name in Sizes._fields))

    @functools.cached_property
    def proof(self) -> Proof | None:
        return prove(self.cell)

    @functools.cached_property
    def _other_settings(self) -> str:
        cell = self.cell
        return repr(
            [describing.data_digest(cell), cell.model.model_dump(exclude={*Sizes._fields, "layers"}), cell.train]
        )

    def contains(self, other: "Candidate") -> bool:
        """Whether it has the other's parts and training, and is at least as large in every size."""
        if self._other_settings != other._other_settings:
            return False
        return all(own >= theirs for own, theirs in zip(self.sizes, other.sizes, strict=True))


Size = tuple[Candidate, ...]
"""The candidates that share compiled code. They have the same sizes, and differ in their parts."""


def in_order(study: Study) -> list[Size]:
    """Sorts a study's cells into sizes: the narrowest first, and at each width every size before those it contains."""
    sizes: dict[Hashable, list[Candidate]] = defaultdict(list)
    for variant in {variant.cell.id: variant for variant in study.variants}.values():
        sizes[variant.cell.static_key].append(Candidate(cast(SequenceSpec, variant.cell), variant.labels))
    largest_first = sorted(map(tuple, sizes.values()), key=lambda size: size[0].sizes, reverse=True)
    return sorted(largest_first, key=lambda size: size[0].sizes.d_model)


def smaller_than(limit: float, sizes: Sequence[Size]) -> set[Candidate]:
    """Gives the candidates with fewer parameters than the limit."""
    candidates = [candidate for size in sizes for candidate in size]
    return set(candidates if limit == math.inf else _counted_below(limit, candidates))


def _counted_below(limit: float, candidates: Iterable[Candidate]) -> Iterator[Candidate]:
    """Counting takes a trace of the model. So it passes over any candidate that contains one which is too large."""
    too_large: list[Candidate] = []
    for candidate in sorted(candidates, key=lambda candidate: candidate.sizes):
        if any(map(candidate.contains, too_large)):
            continue
        if candidate.cell.num_params < limit:
            yield candidate
        else:
            too_large.append(candidate)

"""The family of Transformers: encoders, decoders and both, on sequences."""

from xorjax.core.family import Family, SizeSearch, lazy
from xorjax.families.sequences.units import comparison
from xorjax.families.transformer.builder import TransformerBuilder, is_implied_by, key_owners
from xorjax.families.transformer.search.space import check_goal, size_space

TRANSFORMER = Family(
    name="Transformers",
    kinds=("encoder", "decoder", "encoder_decoder"),
    builder=TransformerBuilder,
    group=lazy(f"{__name__}.training:TransformerGroup.covering"),
    model=lazy(f"{__name__}.model:TransformerModel"),
    tasks="sequences",
    validates=True,
    is_implied_by=is_implied_by,
    key_owners=key_owners,
    comparison=comparison,
    judge=lazy(f"{__name__}.heads.judging:judge"),
    search=lazy(f"{__name__}.search.ladder:search"),
    sizes=SizeSearch(size_space, check_goal, lazy(f"{__name__}.search.sizes:search_sizes")),
    tables=lazy("xorjax.families.sequences.tables:further_tables"),
    knock_out=lazy(f"{__name__}.knockout.tables:knock_out"),
)

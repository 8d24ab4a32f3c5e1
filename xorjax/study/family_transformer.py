"""The family of Transformers: encoders, decoders and both, on sequences."""

from xorjax.analyses.search.space import check_goal, size_space
from xorjax.report.units import comparison
from xorjax.study.spec import Family, SizeSearch, lazy
from xorjax.study.transformer import TransformerBuilder, is_implied_by, key_owners

TRANSFORMER = Family(
    name="Transformers",
    kinds=("encoder", "decoder", "encoder_decoder"),
    builder=TransformerBuilder,
    group=lazy("xorjax.training.transformer:TransformerGroup.covering"),
    model=lazy("xorjax.trained.transformer:TransformerModel"),
    tasks="sequences",
    validates=True,
    is_implied_by=is_implied_by,
    key_owners=key_owners,
    comparison=comparison,
    judge=lazy("xorjax.analyses.proofs.heads.judging:judge"),
    search=lazy("xorjax.analyses.search.ladder:search"),
    sizes=SizeSearch(size_space, check_goal, lazy("xorjax.analyses.search.sizes:search_sizes")),
    tables=lazy("xorjax.analyses.tables:further_tables"),
    knock_out=lazy("xorjax.analyses.knockouts.tables:knock_out"),
)

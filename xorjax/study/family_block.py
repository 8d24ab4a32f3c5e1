"""The family of the block: one attention on a truth table, small enough to prove things about."""

from xorjax.study.block import BlockBuilder
from xorjax.study.spec import Family, lazy

BLOCK = Family(
    name="the block",
    kinds=("block",),
    builder=BlockBuilder,
    group=lazy("xorjax.training.block:BlockGroup.covering"),
    model=lazy("xorjax.trained.block:BlockModel"),
    # As a table, its curves would be twenty times the size of runs.csv. They stay in the store.
    writes_curves=False,
    fit_seeds=64,
    key_owners=lambda: {"the block": list(BlockBuilder.classes.values())},
    judge=lazy("xorjax.analyses.proofs.block.judging:judge"),
    minimal_sets=lazy("xorjax.analyses.proofs.block.judging:minimal_sets"),
    search=lazy("xorjax.analyses.search.block:search"),
    screen=lazy("xorjax.report.block_screen:block_lines"),
)

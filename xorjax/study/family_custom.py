"""The family of the user's own Flax modules, Linen or NNX, on the tasks that Transformers have."""

from xorjax.report.units import comparison
from xorjax.study.custom import CustomBuilder, CustomConfig
from xorjax.study.spec import Family, lazy

CUSTOM = Family(
    name="Flax modules of your own",
    kinds=(),
    builder=CustomBuilder,
    group=lazy("xorjax.training.custom:CustomGroup.covering"),
    model=lazy("xorjax.trained.custom:CustomModel"),
    takes_plug_ins=True,
    tasks="sequences",
    validates=True,
    key_owners=lambda: {"a Flax module of your own": [CustomConfig]},
    comparison=comparison,
    tables=lazy("xorjax.analyses.tables:further_tables"),
)

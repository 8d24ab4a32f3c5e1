"""The options that several commands share."""

from typing import Annotated

from typer import Option

Seeds = Annotated[int | None, Option(metavar="N", min=1, help="Train seeds 0 to N-1.")]
Steps = Annotated[int | None, Option(metavar="N", min=1, help="Training steps for each run.")]
Label = Annotated[str | None, Option(metavar="COLUMN", help="The CSV column that holds the label. Default: the last.")]
Device = Annotated[str | None, Option(metavar="cpu|gpu|tpu", help="Default: the best that is present.")]
Assignments = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a setting. A list gives the values to try.")
]
Quiet = Annotated[bool, Option("--quiet", help="Show no progress.")]

TASK_HELP = (
    "A truth table: xor, xnor, and, or, parity:3, majority:3, table:0110, or a CSV file. "
    "For Transformers, also a generated task or file.py:function."
)

"""What is worked out from trained runs: proofs, searches, knock-outs, diagnostics and comparisons.

To add a table or a section to every sweep's report, define an `Analysis` in a file here and list it in `ANALYSES`.
"""

from xorjax.analyses import curves, diagnostics, lengths, mistakes, sensitivity, solving
from xorjax.analyses.knockouts import summary as knockouts

# The page has their sections in this order.
ANALYSES = [
    sensitivity.SENSITIVITY,
    lengths.LENGTHS,
    solving.STEPS_TO_THRESHOLD,
    curves.CURVES,
    mistakes.MISTAKES,
    diagnostics.RELIABILITY,
    diagnostics.COSTS,
    diagnostics.BIAS_PARAMETERS,
    knockouts.KNOCKOUTS,
]

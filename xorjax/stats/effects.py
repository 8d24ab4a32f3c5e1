from xorjax.stats.contrasts import comparisons_frame as comparisons_frame  # FORWARD
from xorjax.stats.contrasts import effects_frame as effects_frame  # FORWARD

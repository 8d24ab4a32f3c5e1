from xorjax.core.platforms import core_count as core_count  # FORWARD
from xorjax.core.platforms import use_every_core as use_every_core  # FORWARD

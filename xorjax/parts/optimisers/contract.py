from xorjax.parts.optimisers import Trained as Trained  # FORWARD
from xorjax.parts.optimisers import make_optimiser as make_optimiser  # FORWARD

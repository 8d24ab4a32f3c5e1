from xorjax.parts.optimisers import SCHEDULES as SCHEDULES  # FORWARD
from xorjax.parts.optimisers import make_schedule as make_schedule  # FORWARD

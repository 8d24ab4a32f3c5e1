from xorjax.core.runs import HALF_PRECISION_TIE_MARGIN as HALF_PRECISION_TIE_MARGIN  # FORWARD
from xorjax.core.runs import TIE_MARGIN as TIE_MARGIN  # FORWARD
from xorjax.core.runs import least_lead as least_lead  # FORWARD
from xorjax.core.runs import meets as meets  # FORWARD

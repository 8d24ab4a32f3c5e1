from xorjax.plugins.linen import DECLARED as DECLARED  # FORWARD
from xorjax.plugins.linen import is_dry_run as is_dry_run  # FORWARD
from xorjax.plugins.linen import param as param  # FORWARD

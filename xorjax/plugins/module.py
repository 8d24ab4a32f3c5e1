from xorjax.plugins.linen import PartModule as PartModule  # FORWARD
from xorjax.plugins.linen import apply_part as apply_part  # FORWARD
from xorjax.plugins.linen import vmap_part as on_each_example  # noqa: F401  FORWARD

from xorjax.store.folder import EVERYTHING as EVERYTHING  # FORWARD
from xorjax.store.folder import drafting as drafting  # FORWARD

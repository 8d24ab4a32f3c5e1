from xorjax.store.folder import SNAPSHOT as SNAPSHOT  # FORWARD
from xorjax.store.folder import check_snapshot as check_snapshot  # FORWARD
from xorjax.store.folder import read_snapshot as read_snapshot  # FORWARD
from xorjax.store.folder import write_snapshot as write_snapshot  # FORWARD

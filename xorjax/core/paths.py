from xorjax.core.errors import PathLike as PathLike  # FORWARD
from xorjax.core.errors import as_folder as as_folder  # FORWARD
from xorjax.core.errors import is_file as is_file  # FORWARD

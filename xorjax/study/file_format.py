"""The keys of `[task]` that say outright how a file is read."""

from xorjax.fields import Config


class FileFormat(Config):
    """A key that is left out is worked out from the file. docs/files.md explains each."""

    encoding: str | None = None
    delimiter: str | None = None
    quoting: bool | None = None
    skip_rows: int | None = None

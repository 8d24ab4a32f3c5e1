"""The keys of `[task]` that say outright how a file is read."""

from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from xorjax.fields import Config

_WORDS = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "none": False, "true": True, "false": False}
_IN_WORDS = BeforeValidator(lambda value: _WORDS.get(str(value).lower(), value))


def _one_character(delimiter: str) -> str:
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise ValueError("should be tab, space, or one character other than a quote or a line end")
    return delimiter


class FileFormat(Config):
    """A key that is left out is worked out from the file. docs/files.md explains each."""

    encoding: str | None = None
    delimiter: Annotated[str, _IN_WORDS, AfterValidator(_one_character)] | None = None
    quoting: Annotated[bool, _IN_WORDS] | None = None
    skip_rows: Annotated[int, Field(ge=0, le=1_000_000)] | None = None

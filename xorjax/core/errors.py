"""The errors that xorjax raises on purpose."""

import difflib
import os
import sys
import traceback
import warnings
from collections.abc import Iterable
from pathlib import Path


class InputError(ValueError):
    """A bad flag, value, file or folder. The command line exits with status 2."""


class CheckpointError(InputError):
    """A saved model is missing, damaged, or from a newer release."""


class NoModelFound(RuntimeError):
    """A search found no model that solves the task. The message says what was ruled out."""


class SoundnessError(RuntimeError):
    """A cell was both solved and proved impossible, which is a fault in xorjax."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """The sentence that follows "unknown X": the nearest known word, or else all of them."""
    choices = {choice.lower(): choice for choice in known}
    nearest = difflib.get_close_matches(word.lower(), choices, n=1)
    if nearest:
        return f"Did you mean {choices[nearest[0]]!r}?"
    return f"Choose from: {', '.join(choices.values())}."


def warn_caller(message: str) -> None:
    """Warns at the line of the user's program that called xorjax."""
    package = str(Path(__file__).parents[1]) + os.sep
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    inside = [level for level, file in enumerate(files, 1) if file.startswith(package)]
    warnings.warn(message, stacklevel=inside[-1] + 1)

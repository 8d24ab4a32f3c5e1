"""Turns raw text into tokens and back. A checkpoint carries its tokeniser."""

import base64
import dataclasses
import functools
import importlib
import io
import re
import sys
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, Self

from xorjax.core.errors import InputError

Unit = Literal["characters", "words", "subwords"]
RARE = "<unk>"
"""This stands in outputs for the tokens that the vocabulary lacks."""
_SPACE = "\u2581"


def text_library(name: str, purpose: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise InputError(f"{purpose} needs xorjax's `text` extra: pip install sentencepiece sacrebleu") from None


@dataclasses.dataclass(frozen=True)
class Tokeniser:
    """Cuts text into characters, words or subwords, and joins them again."""

    unit: Unit
    lowercase: bool = False
    keeps_layout: bool = False
    """Whether line breaks and runs of spaces count, as they do in running text."""
    peels_punctuation: bool = False
    """Whether "good!" is two words. That cannot be undone, so it suits inputs only."""
    subword_model: str = dataclasses.field(default="", repr=False)
    """This is SentencePiece's model, in base 64."""

    def normalised(self, text: str) -> str:
        text = unicodedata.normalize("NFC", text.lower() if self.lowercase else text)
        return text if self.keeps_layout else " ".join(text.split())

    def fewest_tokens(self, text: str) -> int:
        """Gives a lower bound on the tokens in normalised text, which is quick and needs no training."""
        return len(text) if self.unit == "characters" else len(text.split())

    def split(self, text: str) -> tuple[str, ...]:
        text = self.normalised(text)
        tokens: Iterable[str] = text
        if self.unit == "subwords":
            tokens = self._subwords.encode(text, out_type=str)
        elif self.unit == "words":
            tokens = re.findall(r"\S+|\n", text)
            tokens = (part for word in tokens for part in _peeled(word)) if self.peels_punctuation else tokens
        # One object for each distinct token, or a large file would take fifty bytes a token.
        return tuple(map(sys.intern, tokens))

    def join(self, tokens: Iterable[Any]) -> str:
        if self.unit == "words":
            return " ".join(map(str, tokens)).replace(" \n", "\n").replace("\n ", "\n")
        text = "".join(map(str, tokens))
        text = text.replace(_SPACE, " ") if self.unit == "subwords" else text
        return text if self.keeps_layout else " ".join(text.split())

    def trained_on(self, texts: Sequence[str], size: int) -> Self:
        """Learns byte-pair merges from these texts, if the unit is subwords."""
        if self.unit != "subwords":
            return self
        lines = [line for text in texts for line in self.normalised(text).split("\n") if line.strip()]
        # The trainer skips very long lines, and refuses a size with no room for every character.
        pieces = [line[i : i + 1000] for line in lines for i in range(0, len(line), 1000)]
        if not pieces:
            raise InputError("there is no text to learn subwords from")
        model = io.BytesIO()
        text_library("sentencepiece", "tokens = 'subwords'").SentencePieceTrainer.train(
            sentence_iterator=iter(pieces),
            model_writer=model,
            model_type="bpe",
            vocab_size=max(size, len(set().union(*pieces)) + 4),
            hard_vocab_limit=False,
            character_coverage=1.0,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            add_dummy_prefix=not self.keeps_layout,
            user_defined_symbols=["\n"],
            bos_id=-1,
            eos_id=-1,
            num_threads=1,
            minloglevel=2,
        )
        return dataclasses.replace(self, subword_model=base64.b64encode(model.getvalue()).decode())

    @functools.cached_property
    def _subwords(self) -> Any:
        library = text_library("sentencepiece", "a model of subwords")
        return library.SentencePieceProcessor(model_proto=base64.b64decode(self.subword_model))


def _peeled(word: str) -> Iterator[str]:
    start, stop = 0, len(word)
    while start < stop and unicodedata.category(word[start]).startswith("P"):
        start += 1
    while start < stop and unicodedata.category(word[stop - 1]).startswith("P"):
        stop -= 1
    return filter(None, (*word[:start], word[start:stop], *word[stop:]))

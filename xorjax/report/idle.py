"""Finds the settings of a Transformer that make no difference to it."""

from collections.abc import Iterator, Mapping
from typing import Any

from xorjax.models.transformer.config import TransformerConfig

_TERMS = ("alignment", "separation", "cohesion")
_OF_A_FLOCK = ("distance", "neighbourhood", "neighbours", "radius", "heading", "tau", "delta", "kappa")


def idle_in_model(config: TransformerConfig, gives_label: bool) -> Iterator[str]:
    if not config.feed_forward:
        yield from ("d_ff", "activation")
    if config.norm == "none":
        yield "norm_type"
    if config.positions != "rope":
        yield "rope_base"
    if config.kind != "encoder" or not gives_label:
        yield "readout"
    if config.kind == "encoder":
        yield "decoder_layers"
    if config.kind == "decoder" and config.decoder_layers:
        yield "layers"
    if config.logit_bias == "none":
        yield "logit_bias"


def ascender_terms(options: Mapping[str, Any]) -> list[str]:
    """The terms that can add anything: those that are switched on, unless their beta is fixed at zero."""

    def beta_of(term: str) -> Any:
        return options["beta"] if options[f"beta_{term}"] is None else options[f"beta_{term}"]

    return [term for term in _TERMS if options[term] and (options["learn_betas"] or beta_of(term) != 0)]


def idle_in_ascender(options: Mapping[str, Any]) -> Iterator[str]:
    terms = ascender_terms(options)
    yield from (f"beta_{term}" for term in _TERMS if not options[term])
    if options["form"] == "positional" or not terms:
        yield from _OF_A_FLOCK
    if options["neighbourhood"] == "knn":
        yield "radius"
    if "alignment" not in terms:
        yield "heading"
    if "separation" not in terms:
        yield from ("delta", "kappa")
    if terms == ["alignment"]:
        yield "tau"

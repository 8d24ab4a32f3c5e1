"""Estimates the work and the memory of a Transformer, for the planner."""

from xorjax.models.architecture import ModelCost, batch_elements
from xorjax.models.transformer.module import Transformer
from xorjax.models.transformer.parts import cached_elements, layer_sizes, scores_computed, scores_held
from xorjax.parts.attention.blockwise import LONGEST_PLAIN
from xorjax.plugins.layer_probes import Workload, workload

# The masks whose code costs the most time, in that order.
_COSTLY_MASKS = ("feed_forward", "norm", "positions", "softmax", "residual", "output_gate", "qk_norm", "sink")
# Attention's matrices outweigh the other activations once heads x length is so many times the model's width.
_ATTENTION_HEAVY = 6
_CACHED_SCORES = 2**15


def mixer_workload(module: Transformer) -> Workload:
    """Gives the mean over the layers of what their mixers hold, where attention counts as nothing."""
    config = module.bound_config
    sizes = layer_sizes("mixer", config, module.max_length)
    each = [workload(mixer, sizes) for mixer in config.mixers if mixer != "attention"]
    return Workload(*(sum(values) / len(config.mixers) for values in zip((0, 0), *each, strict=True)))


def transformer_cost(module: Transformer, length: int, platform: str, beam: int, shows_attention: bool) -> ModelCost:
    config, outputs = module.bound_config, len(module.logit_ids)
    encoder_layers, decoder_layers = (config.stacks.get(stack, 0) for stack in ("encoder", "decoder"))
    depth = encoder_layers + decoder_layers * (1.5 if encoder_layers else 1)
    has_logit_bias, mixers = "logit_bias" in config.parts, mixer_workload(module)

    def numbers_per_token(scores: int) -> float:
        attention = (16 if has_logit_bias else 4) * config.heads * scores
        return depth * (10 * config.d_model + 2 * config.ff_size + attention + mixers.residuals)

    held, computed = scores_held(config, length), scores_computed(config, length)
    # On an accelerator, the embedding's gradient reads the tokens as one-hot rows.
    one_hot = 0 if platform == "cpu" else module.vocabulary
    # The diagnostics read all the attention weights of every layer.
    evaluated_scores = max(beam * held, int(depth * length) if shows_attention else 0)
    evaluated_batch = batch_elements(cached_elements(config, outputs), platform)
    is_attention_heavy = config.heads * length >= _ATTENTION_HEAVY * config.d_model and computed >= length
    return ModelCost(
        activations=numbers_per_token(held) + one_hot + mixers.residuals,
        work=numbers_per_token(computed) + depth * mixers.state,
        evaluation_elements=2 * evaluated_batch + 4 * config.heads * length * evaluated_scores,
        depth=depth,
        # A logit bias is about as much code as the rest of its layer, and so is a recurrence.
        code_factor=2 if has_logit_bias or mixers.state else 1,
        # XLA spends much of a recurrence's time on moving small arrays about.
        lane_gain=2 - config.mixers.count("attention") / len(config.mixers) if mixers.state else 1,
        microbatch_size=max(1, _CACHED_SCORES // (config.heads * length**2)) if is_attention_heavy else None,
        cudnn_head_size=config.key_size if length > LONGEST_PLAIN and config.has_attention else None,
        costly_settings=("mixer.decay", *(f"model.{name}" for name in _COSTLY_MASKS)),
        table_size=config.d_model * module.vocabulary,
        logits=outputs,
        width=config.d_model,
    )

"""What is particular to Transformers in the training of a group of cells."""

import dataclasses
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp

from xorjax.engine.compiling import GPU_OPTIONS
from xorjax.engine.group import Cost, Params, Run
from xorjax.engine.workers import accepted
from xorjax.models.network import batch_elements
from xorjax.models.transformer.context import Context, Masks
from xorjax.models.transformer.module import Transformer
from xorjax.models.transformer.names import declared_by
from xorjax.models.transformer.network import TransformerNetwork, cached_elements, scores_computed, scores_held
from xorjax.parts.attention.blockwise import LONGEST_PLAIN
from xorjax.parts.attention.fused import why_not_fused
from xorjax.plugins.binding import Numbers, numbers_of
from xorjax.training.batches import Batch, split_batch
from xorjax.training.sequences import SequenceGroup, Variation, resolved

_ATTENTION_HEAVY, _CACHED_ELEMENTS = 6, 2**15


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransformerGroup(SequenceGroup):
    """The module builds every part that any of the cells has. A run's masks turn off those that its cell lacks."""

    module: Transformer
    may_fuse: bool = False
    """Whether its steps may use cuDNN's attention."""

    @property
    def specialisable(self) -> tuple[str, ...]:
        masks = ("feed_forward", "norm", "positions", "softmax", "residual", "output_gate", "qk_norm", "sink")
        return *_switches_of(self.module), *(f"model.{name}" for name in masks)

    @classmethod
    def shapes_for(cls, cell: Any, variation: Variation) -> dict[str, tuple[int, ...]]:
        return masked_shapes(cell.architecture.module, variation, tuple(numbers_of(cell.architecture.parts).items()))

    def network(self, params: Params, run: Run, batch: Batch | None = None) -> TransformerNetwork:
        settings = resolved(self.variation, run.settings)
        context = masked_context(self.module, settings, settings["options"])
        if batch is not None:
            context = context._replace(stream=batch.stream, part=batch.part, is_padded=self.dataset.is_padded)
            context = context._replace(may_fuse=self.may_fuse)
        return TransformerNetwork(self.module, params, context, platform=self.platform)

    def on_platform(self, platform: str) -> Self:
        group = super().on_platform(platform)
        if platform != "gpu" or self.precision != "bfloat16" or self.dataset.longest <= LONGEST_PLAIN:
            return group
        if fault := fused_kernel_fault(self.module.sizes.d_k):
            return dataclasses.replace(group, remark=f"Long inputs do without cuDNN's attention: {fault}")
        return dataclasses.replace(group, may_fuse=True, remark="Long inputs use cuDNN's attention where it applies.")

    @property
    def depth(self) -> float:
        sizes = self.module.sizes
        return sizes.encoder_layers + sizes.decoder_layers * (1.5 if sizes.encoder_layers else 1)

    @property
    def cost(self) -> Cost:
        cost = super().cost
        # A logit bias is about as much code as the rest of its layer.
        factor = 2 if self.module.sizes.parts.logit_bias else 1
        launches = {"launches": factor * cost.launches, "evaluation_launches": factor * cost.evaluation_launches}
        return dataclasses.replace(cost, compile_seconds=factor * cost.compile_seconds, **launches)

    def activations_of_a_token(self, length: int) -> float:
        # On an accelerator, the embedding's gradient reads the tokens as one-hot rows.
        one_hot = 0 if self.platform == "cpu" else self.module.sizes.vocabulary
        return self._numbers_of_a_token(scores_held(self.module.sizes, length)) + one_hot

    def work_of_a_token(self, length: int) -> float:
        return self._numbers_of_a_token(scores_computed(self.module.sizes, length))

    def _numbers_of_a_token(self, scores: int) -> float:
        sizes = self.module.sizes
        attention = (16 if sizes.parts.logit_bias else 4) * sizes.heads * scores
        return self.depth * (10 * sizes.d_model + 2 * sizes.d_ff + attention) + 2 * len(sizes.output_ids)

    @property
    def evaluation_elements(self) -> int:
        sizes, length = self.module.sizes, self.dataset.longest
        scores = self.scoring.beam * scores_held(sizes, length)
        # The diagnostics read all the weights of every layer.
        scores = max(scores, int(self.depth * length)) if self.scoring.diagnoses else scores
        return 2 * batch_elements(cached_elements(sizes), self.platform) + 4 * sizes.heads * length * scores

    def pieces(self, batch: Batch) -> Batch | None:
        """Splits a batch whose attention matrices outweigh its other activations, so that they stay in the cache."""
        if self.in_lanes:
            return super().pieces(batch)
        sizes = self.module.sizes
        rows, length = len(batch.examples[1]), max(array.shape[1] for array in batch.examples)
        if sizes.heads * length < _ATTENTION_HEAVY * sizes.d_model or scores_computed(sizes, length) < length:
            return None
        fitting = max(1, _CACHED_ELEMENTS // (sizes.heads * length**2))
        count = rows // max(size for size in range(1, fitting + 1) if rows % size == 0)
        return split_batch(batch, count) if count > 1 else None


@functools.cache
def fused_kernel_fault(width: int) -> str:
    """Says why this process's GPU cannot use cuDNN's attention for heads of this width. It is "" if it can."""
    gpu = jax.local_devices(backend="gpu")[0]
    with jax.default_device(gpu):
        options = accepted(GPU_OPTIONS, gpu)
        return why_not_fused(width, True, options) or why_not_fused(width, False, options)


def _switches_of(module: Transformer) -> list[str]:
    return [f"{bound.part.kind.key}.{name}" for bound in module.sizes.parts if bound for name in bound.part.switches]


def masked_context(module: Transformer, settings: dict[str, Any], numbers: Numbers) -> Context:
    switches = {name: settings[name] for name in _switches_of(module)}
    return Context(Masks(*(settings[name] for name in Masks._fields)), {**numbers, **switches})


@functools.lru_cache(maxsize=256)
def masked_shapes(module: Transformer, variation: Variation, numbers: Any) -> dict[str, tuple[int, ...]]:
    settings = resolved(variation, {name: jnp.asarray(False) for name, _ in variation})
    tensors = declared_by(module, masked_context(module, settings, dict(numbers)))
    return {name: tensor.shape for name, tensor in tensors.items()}

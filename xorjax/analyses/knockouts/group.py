"""Cells whose knock-outs share compiled code, and what that code computes for one run."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from xorjax.analyses.knockouts.metrics import Judging
from xorjax.analyses.knockouts.parts import Part, parts_of, taps_for, zeros_for
from xorjax.engine.group import Metrics, Params, Tree
from xorjax.models.network import batch_elements
from xorjax.models.transformer.config import static_part
from xorjax.models.transformer.context import mask_values
from xorjax.models.transformer.module import Transformer
from xorjax.models.transformer.network import TransformerNetwork, cached_elements, scores_held
from xorjax.plugins.binding import Bound
from xorjax.tasks.encoding import PAD, Arrays, Buckets, Dataset
from xorjax.trained.model import saved_parts
from xorjax.trained.transformer import TransformerModel
from xorjax.training.evaluation import Evaluation, by_column
from xorjax.training.mapping import for_each_example, joined
from xorjax.training.rescoring import measures_of
from xorjax.training.scoring import Measures
from xorjax.training.sequences import Variation, as_numbers, resolved, variation_of
from xorjax.training.transformer import masked_context, masked_shapes


class Run(NamedTuple):
    """All that differs between the runs of a group."""

    params: Params
    settings: Tree
    stand_ins: Mapping[str, Any]
    """What takes the place of each activation that is knocked out."""


@dataclasses.dataclass(frozen=True)
class Static:
    """What selects the code. Cells that agree on it are one group."""

    module: Transformer
    dataset: Dataset
    beam: int
    validated: tuple[str, ...]
    tested: tuple[str, ...]
    metric_parts: tuple[Bound, ...]

    @property
    def measures(self) -> Measures:
        return measures_of(self.metric_parts)


class Member(NamedTuple):
    """A cell, split into what is static and what is traced, as it was for training."""

    static: Static
    switches: dict[str, Any]
    options: dict[str, Any]
    length_penalty: float

    @classmethod
    def of(cls, judging: Judging) -> "Member":
        model, metrics = judging.model, (judging.metric, judging.goal)
        (module, switches, options), train = _split(model), model._description["train"]
        validated = tuple(sorted({judging.loss, *map(judging.on_validation, metrics)}))
        tested = tuple(sorted(set(map(judging.on_device, metrics))))
        static = Static(module, model._dataset, train["beam"], validated, tested, judging.metric_parts(validated))
        return cls(static, switches, options, float(train["length_penalty"]))

    @property
    def parts(self) -> list[Part]:
        return parts_of(self.static.module.sizes, self.switches["feed_forward"])


def _split(model: TransformerModel) -> tuple[Transformer, dict[str, Any], dict[str, Any]]:
    """Gives the module that a model shares with others, and the switches and the options that make it this one."""
    module = model._network.module
    switches, parts = mask_values(module.config), {}
    options: dict[str, Any] = {}
    for key, saved in saved_parts(model._description).items():
        bound: Bound = getattr(module.config, key)
        fixed = tuple((name, value) for name, value in bound.options if name not in saved["numbers"])
        traced = dataclasses.replace(bound, options=fixed, traced=tuple(saved["numbers"]))
        parts[key] = traced.with_traced_switches()
        switches |= {name: saved["options"][name] for name in bound.part.switches}
        options |= saved["numbers"]
    return module.clone(config=static_part(module.config.model_copy(update=parts))), switches, options


@dataclasses.dataclass(frozen=True, eq=False)
class Group:
    members: Sequence[Member]
    platform: str

    @property
    def static(self) -> Static:
        return self.members[0].static

    @cached_property
    def variation(self) -> Variation:
        return variation_of([member.switches for member in self.members])

    @cached_property
    def parts(self) -> list[Part]:
        """The parts that any of the cells has."""
        return max((member.parts for member in self.members), key=len)

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return masked_shapes(self.static.module, self.variation, tuple(self.members[0].options.items()))

    def run(self, member: Member, params: Mapping[str, Any]) -> Run:
        """Gives a run's arrays. The tensors that only other cells have are zeros, which its masks turn off."""
        tensors = {name: params.get(name, np.zeros(shape, np.float32)) for name, shape in self.shapes.items()}
        settings = as_numbers(self.variation, member.switches)
        settings |= {"model": member.options, "length_penalty": member.length_penalty}
        return Run(tensors, settings, zeros_for(self.parts, self.static.module.sizes))

    @property
    def data(self) -> Buckets:
        """The validation and test data, and any further test length that a metric names."""
        splits, tested = self.static.dataset.splits, self.static.tested
        named = [split for split in splits if any(name.endswith(f"_{split}") for name in tested)]
        return {split: splits[split] for split in ("validation", "test", *named)}

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @property
    def run_work(self) -> float:
        """About how many products a run's knock-outs take. A token costs some however small the model is."""
        sizes, length = self.static.module.sizes, self.static.dataset.longest
        tokens = sum(bucket.source.size + bucket.tokens.size for split in self.data.values() for bucket in split)
        attention = sum(sizes.stacks.values()) * length * sizes.d_model
        return 2.0 * self.static.beam * len(self.parts) * tokens * (self.size + 2 * attention + 4000)

    @property
    def run_bytes(self) -> int:
        """About what a run holds on its device: its weights, and each validation example's share of the means."""
        stand_ins = zeros_for(self.parts, self.static.module.sizes).values()
        sums = self.static.dataset.count("validation") * sum(array.size for array in stand_ins)
        return 4 * (self.size + sums)

    @property
    def trial_bytes(self) -> int:
        """About what one trial holds while it is evaluated."""
        sizes, dataset = self.static.module.sizes, self.static.dataset
        scores = self.static.beam * sizes.heads * dataset.longest * scores_held(sizes, dataset.longest)
        answers = max(map(dataset.count, self.data)) * (dataset.longest + 8)
        return 4 * (4 * batch_elements(cached_elements(sizes), self.platform) + 4 * scores + answers)

    # What is compiled.

    def validation(self, data: Buckets, run: Run, is_out: Array) -> Metrics:
        """Scores a run on validation data, without the parts that `is_out` marks."""
        found = self._evaluation(run, is_out).of_split(data["validation"], self.static.measures)
        return {name: found[name] for name in self.static.validated}

    def test(self, data: Buckets, run: Run, is_out: Array) -> Metrics:
        """The same on test data, as `runs.csv` was scored. What no wanted figure needs is not computed."""
        static, splits = self.static, {name: split for name, split in data.items() if name != "validation"}
        found = self._evaluation(run, is_out).final(
            splits, static.measures, static.beam, run.settings["length_penalty"]
        )
        metrics = by_column(found, on_validation=())
        return {name: metrics[name] for name in static.tested}

    def means(self, data: Buckets, run: Run) -> Metrics:
        """Gives the mean of each activation over the tokens of the validation data, padding aside."""
        network = self._network(run, {})
        of_buckets = [for_each_example(partial(self._sums, run), network, bucket, 1) for bucket in data["validation"]]
        totals = {name: values.sum(0) for name, values in joined(of_buckets).items()}
        return {name: totals[name] / totals[name.partition(".")[0]] for name in run.stand_ins}

    def _sums(self, run: Run, example: Arrays) -> Metrics:
        """Adds up each activation over an example's tokens. Under each stack's name is the number of those."""
        module, (source, tokens, _) = self.static.module, map(jnp.asarray, example)
        is_real = dict.fromkeys(("encoder", "decoder"), tokens != PAD)
        if module.config.kind == "encoder_decoder":
            # Numbers are never padding, even where they are 0.
            is_real["encoder"] = (source != PAD) | bool(module.value_positions)
        sums = {stack: flags.sum() for stack, flags in is_real.items()}

        def add_up(name: str, x: Array) -> Array:
            flags = is_real[name.partition(".")[0]].reshape(*[1] * (x.ndim - 2), -1, 1)
            sums[name] = jnp.where(flags, x, 0).sum((0, -2))
            return x

        self._network(run, {name: partial(add_up, name) for name in run.stand_ins}).logits(source, tokens)
        return sums

    def _evaluation(self, run: Run, is_out: Array) -> Evaluation:
        network = self._network(run, taps_for(self.parts, is_out, run.stand_ins))
        return Evaluation(network, self.static.dataset, team=1, one_by_one=False)

    def _network(self, run: Run, taps: Mapping[str, Any]) -> TransformerNetwork:
        module, settings = self.static.module, resolved(self.variation, run.settings)
        context = masked_context(module, settings, settings["model"])._replace(taps=taps)
        return TransformerNetwork(module, run.params, context, platform=self.platform)

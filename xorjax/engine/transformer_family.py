"""A Transformer on a data set, as the engine sees it."""

import dataclasses
import itertools
import zlib
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from numpy.typing import NDArray

from xorjax.engine.batches import Batch, batch_shapes, bucket_at, draw_batch, split_batch
from xorjax.engine.diagnostics import DIAGNOSTICS, diagnose
from xorjax.engine.family import Cost, Metrics, Outputs, Tree, for_each_seed, unit_draws
from xorjax.engine.optimisers import SCHEDULES, make_optimiser
from xorjax.engine.scoring import Decoding, evaluation_elements, score_split, token_losses
from xorjax.engine.text_metrics import text_metrics
from xorjax.models import noise
from xorjax.models.transformer import Network
from xorjax.models.transformer_config import Architecture, Flags
from xorjax.runs import Runs, curve_steps, make_runs
from xorjax.study.transformer_cell import TransformerCell
from xorjax.tasks.encoding import Arrays, Dataset, spread_sample

_CURVE_EXAMPLES = 128
# A device's part of a step must outweigh adding up the gradients.
_SHARED_STEP_SECONDS = 1e-3
_ATTENTION_HEAVY, _CACHED_ELEMENTS = 6, 2**15
_OPTION = "logit_bias."
_CURVES = ("nll", "accuracy", "exact_match")
_OPTIONAL = ("weight_decay", "clip_norm", "label_smoothing")
_NUMBERS = ("learning_rate", "warmup", "beta1", "beta2", "epsilon", "length_penalty", *_OPTIONAL)


def _settings(cell: TransformerCell) -> dict[str, Any]:
    numbers = {name: float(getattr(cell.train, name)) for name in _NUMBERS}
    numbers |= {_OPTION + name: value for name, value in (cell.bias.numbers if cell.bias else ())}
    return cell.model.flags._asdict() | numbers | {"schedule": SCHEDULES.index(cell.train.schedule)}


@dataclasses.dataclass(frozen=True)
class TransformerFamily:
    """A run's tensors lie end to end in one vector, with zeros for those that only other cells of the group have."""

    dataset: Dataset
    sizes: Architecture
    shapes: tuple[tuple[str, tuple[int, ...]], ...]
    steps: int
    batch_size: int
    optimiser_name: str
    average_last: int
    keeps_best: bool
    diagnoses: bool
    beam: int
    fixed: tuple[tuple[str, Any], ...]
    """The switches on which all the cells agree, and the rates that are zero in all: these need no mask."""
    all_train: bool
    team: int = 1

    broadcasts: ClassVar[bool] = False
    specialisable: ClassVar[tuple[str, ...]] = ("feed_forward", "norm", "positions", "softmax", "residual")

    @classmethod
    def covering(cls, cells: Sequence[TransformerCell]) -> Self:
        first, settings = cells[0], [_settings(cell) for cell in cells]
        shapes = {name: tensor.shape for cell in cells for name, tensor in cell.tensors.items()}
        values = {name: {each[name] for each in settings} for name in (*Flags._fields, *_OPTIONAL)}
        return cls(
            dataset=first.data,
            sizes=first.sizes,
            shapes=tuple(sorted(shapes.items())),
            steps=first.train.steps,
            batch_size=first.train.batch_size,
            optimiser_name=first.train.optimiser,
            average_last=first.train.average_last,
            keeps_best=first.train.checkpoint == "best",
            diagnoses=first.train.diagnostics,
            beam=first.train.beam,
            fixed=tuple((name, settings[0][name]) for name, seen in values.items() if seen in ({True}, {False})),
            all_train=all(
                len(cell.tensors) == len(shapes) and all(t.trains for t in cell.tensors.values()) for cell in cells
            ),
        )

    @property
    def _spans(self) -> dict[str, slice]:
        ends = list(itertools.accumulate((int(np.prod(shape)) for _, shape in self.shapes), initial=0))
        return {name: slice(ends[i], ends[i + 1]) for i, (name, _) in enumerate(self.shapes)}

    @property
    def _size(self) -> int:
        return max(span.stop for span in self._spans.values())

    @property
    def buckets(self) -> int:
        return len(self.dataset.splits["train"])

    @property
    def cost(self) -> Cost:
        sizes, dataset = self.sizes, self.dataset
        layers = sizes.encoder_layers + sizes.decoder_layers * (1.5 if sizes.encoder_layers else 1)
        step_seconds, activations = 5e-9 * self._size, 1
        for rows, source, tokens, share in batch_shapes(dataset, self.batch_size):
            length = max(source, tokens)
            per_token = layers * (
                10 * sizes.d_model + 2 * sizes.d_ff + (16 if sizes.logit_bias else 4) * sizes.heads * length
            )
            own = int(rows * length * (per_token + 2 * len(sizes.output_ids)))
            activations = max(activations, own)
            step_seconds += share * (2e-9 * own + 8e-11 * self._size * rows * length)
        evaluation = 2 * evaluation_elements(sizes) + 4 * self.beam * sizes.heads * dataset.longest**2
        answers = len(dataset.shown) * dataset.longest
        return Cost(
            seconds=self.steps * step_seconds,
            compile_seconds=(2 + 2 * layers) * (1 + self.buckets) / 2,
            working_bytes=4 * (2 * max(activations // self.team, evaluation) + 8 * self._size),
            param_bytes=4 * (self._size + answers // 4),
            cpu_lanes=max(1, min(16, 400_000 // activations)),
            max_team=min(self.batch_size, int(step_seconds / _SHARED_STEP_SECONDS)),
            shared_bytes=sum(array.nbytes for array in jax.tree.leaves(dataset.splits)),
        )

    def data(self) -> Tree:
        splits = self.dataset.splits
        count = min(_CURVE_EXAMPLES, self.dataset.count("train"), self.dataset.count("validation"))

        def stacked(*arrays: NDArray[np.int32]) -> NDArray[np.int32]:
            width = max(array.shape[1] for array in arrays)
            return np.stack([np.pad(array, ((0, 0), (0, width - array.shape[1]))) for array in arrays])

        # One shape for both, so that the model is compiled once for the curves.
        samples = [spread_sample(self.dataset, name, count) for name in ("train", "validation")]
        return {"splits": splits, "curves": jax.tree.map(stacked, *samples[: 1 if self.keeps_best else 2])}

    def traced(self, cell: TransformerCell, seeds: NDArray[np.uint32]) -> Tree:
        initial, trains, spans = np.zeros((len(seeds), self._size), np.float32), np.zeros(self._size, bool), self._spans
        for name, tensor in cell.tensors.items():
            # Each tensor has its own stream, so cells start alike wherever their names and shapes agree.
            for row, seed in zip(initial, seeds.tolist(), strict=True):
                draws = unit_draws((seed, zlib.crc32(name.encode())), tensor.size) if tensor.spread else 0
                row[spans[name]] = tensor.centre + tensor.spread * draws
            trains[spans[name]] = tensor.trains
        settings = {name: np.asarray(value) for name, value in _settings(cell).items()}
        settings = {
            name: value.astype(np.float32) if value.dtype == float else value for name, value in settings.items()
        }
        shared = {"settings": settings, "trains": np.asarray(True) if self.all_train else trains}
        return {"initial": initial, "seed": seeds, **for_each_seed(shared, seeds)}

    def _resolved(self, traced: Tree) -> dict[str, Any]:
        return traced["settings"] | dict(self.fixed)

    def _network(self, params: Array, traced: Tree) -> Network:
        parts = jnp.split(params, [span.stop for span in self._spans.values()][:-1])
        named = {name: part.reshape(shape) for (name, shape), part in zip(self.shapes, parts, strict=True)}
        settings = self._resolved(traced)
        numbers = {name.removeprefix(_OPTION): value for name, value in settings.items() if name.startswith(_OPTION)}
        return Network(self.sizes, Flags(*(settings[name] for name in Flags._fields)), named, numbers)

    def optimiser(self, traced: Tree) -> optax.GradientTransformation:
        return make_optimiser(self.optimiser_name, self._resolved(traced), self.steps, traced["trains"])

    def bucket(self, step: Array) -> Array:
        return bucket_at(self.dataset, self.batch_size, step)

    def batch(self, step: Array, traced: Tree, data: Tree, bucket: int = 0) -> Batch:
        train, stream = data["splits"]["train"][bucket], noise.substream(traced["seed"], step)
        return draw_batch(train, self.batch_size, self.dataset.window, self.team, stream)

    def pieces(self, batch: Batch) -> Batch | None:
        """Where attention's matrices outweigh the other activations, a few examples at a time stay in the cache."""
        rows, length = len(batch.examples[1]), max(array.shape[1] for array in batch.examples)
        if self.sizes.heads * length < _ATTENTION_HEAVY * self.sizes.d_model:
            return None
        fitting = max(1, _CACHED_ELEMENTS // (self.sizes.heads * length**2))
        count = rows // max(size for size in range(1, fitting + 1) if rows % size == 0)
        return split_batch(batch, count) if count > 1 else None

    def loss(self, params: Array, batch: Batch, traced: Tree) -> Array:
        source, tokens, targets = batch.examples
        network = dataclasses.replace(
            self._network(params, traced), stream=batch.stream, part=batch.part, is_padded=self.dataset.is_padded
        )
        logits = network.logits(source, tokens).reshape(targets.size, -1)
        smoothing = self._resolved(traced)["label_smoothing"]
        losses = token_losses(logits, targets.ravel(), self.sizes.output_ids, smoothing, self.dataset.rare_id)
        return losses.sum() / batch.asked

    def _score(self, network: Network, split: Sequence[Arrays], decoding: Decoding | None = None) -> Metrics:
        return score_split(network, split, self.dataset.rare_id, self.team, decoding)

    def monitor(self, params: Array, traced: Tree, data: Tree) -> Metrics:
        network = self._network(params, traced)
        sampled = jax.lax.map(lambda sample: self._score(network, [sample]), data["curves"])
        validation = jax.tree.map(lambda x: x[-1], sampled)
        if self.keeps_best:
            validation = self._score(network, data["splits"]["validation"])
        return {"loss": sampled["nll"][0]} | {f"validation_{name}": validation[name] for name in _CURVES}

    def evaluate(self, params: Array, traced: Tree, data: Tree) -> Metrics:
        network, splits, dataset = self._network(params, traced), data["splits"], self.dataset
        metrics = {}
        if not self.keeps_best:
            validation = self._score(network, splits["validation"])
            metrics = {f"validation_{name}": validation[name] for name in _CURVES}
        # Were the room to answer in set by a bucket's own outputs, it would tell the model how long they are.
        length = dataset.longest if dataset.shown or len(splits["test"]) > 1 else 0
        for split in sorted(splits.keys() - {"train", "validation"}):
            own_length = max(bucket.tokens.shape[1] for bucket in splits[split]) if split != "test" else length
            decoding = Decoding(self.beam, traced["settings"]["length_penalty"], own_length)
            scores = self._score(network, splits[split], decoding)
            answers = scores.pop("answers")
            metrics |= {name if split == "test" else f"{name}_{split}": value for name, value in scores.items()}
            if dataset.shown:
                metrics["answers"] = answers.max(1, keepdims=True) if dataset.layout.form == "label" else answers
        return metrics | (diagnose(network, splits["test"], self.team) if self.diagnoses else {})

    def records(self, cell: TransformerCell, seeds: NDArray[np.uint32], outputs: Outputs) -> Runs:
        spans, task, curves = self._spans, cell.task, outputs.curves
        params = np.concatenate([outputs.params[:, spans[name]] for name in cell.tensors], axis=1)
        diverged = ~np.isfinite(params).all(1) | ~np.isfinite(curves["loss"][:, -1])
        answers: Tree = {"answers": outputs.metrics["answers"]} if cell.data.shown else {}
        found = outputs.metrics | (text_metrics(cell, *answers.values()) if answers else {})
        found |= cell.derived_metrics(np.asarray(found["nll"]))
        names = ["loss", *task.metrics, *(f"validation_{name}" for name in _CURVES)]
        names += [name for name in DIAGNOSTICS if name in found]
        extras: Tree = answers | ({"reliability": found["reliability"]} if self.diagnoses else {})
        # A bias's few numbers a head, such as betas, stay with every run when its large tensors are let go.
        small = [name for name, t in cell.tensors.items() if ".bias." in name and t.size <= self.sizes.heads]
        extras |= {"bias_params": {name: outputs.params[:, spans[name]] for name in small}} if small else {}
        if self.keeps_best:
            best = np.arange(len(seeds)), np.nan_to_num(curves["validation_nll"], nan=np.inf).argmin(1)
            found |= {name: curves[name][best] for name in names if name in curves}
            found["best_step"], names = curve_steps(self.steps)[best[1]].astype(np.float32), [*names, "best_step"]
        found = {"loss": curves["loss"][:, -1]} | found
        metrics = {name: np.where(diverged, np.float32("nan"), found[name]) for name in names}
        return make_runs(
            {
                "seed": seeds,
                "diverged": diverged,
                "solved": task.is_met_by(metrics[task.metric]),
                "score": -metrics["validation_nll"],
                "metrics": metrics,
                "curves": curves,
                "params": params,
                **extras,
            }
        )

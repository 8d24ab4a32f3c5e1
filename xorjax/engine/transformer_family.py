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

from xorjax.engine.family import Cost, Metrics, Outputs, Tree, for_each_seed, unit_draws
from xorjax.engine.optimisers import SCHEDULES, make_optimiser
from xorjax.engine.scoring import score_split, token_losses
from xorjax.models import noise
from xorjax.models.transformer import Network
from xorjax.models.transformer_config import Architecture, Flags
from xorjax.runs import Runs, make_runs
from xorjax.study.transformer_cell import TransformerCell
from xorjax.tasks.encoding import PAD, Arrays, Dataset

_CURVE_EXAMPLES = 128
_CURVES = ("nll", "accuracy", "exact_match")
_OPTIONAL = ("weight_decay", "clip_norm", "label_smoothing")
_NUMBERS = ("learning_rate", "warmup", "beta1", "beta2", "epsilon", "length_penalty", *_OPTIONAL)


def _settings(cell: TransformerCell) -> dict[str, Any]:
    numbers = {name: float(getattr(cell.train, name)) for name in _NUMBERS}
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
    beam: int
    fixed: tuple[tuple[str, Any], ...]
    """The switches on which all the cells agree, and the rates that are zero in all: these need no mask."""
    all_train: bool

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
            batch_size=min(first.train.batch_size, len(first.data.splits["train"].tokens)),
            optimiser_name=first.train.optimiser,
            average_last=first.train.average_last,
            beam=first.train.beam,
            fixed=tuple((name, settings[0][name]) for name, seen in values.items() if seen in ({True}, {False})),
            all_train=all(len(cell.tensors) == len(shapes) and not cell.model.frozen for cell in cells),
        )

    @property
    def _spans(self) -> dict[str, slice]:
        ends = list(itertools.accumulate((int(np.prod(shape)) for _, shape in self.shapes), initial=0))
        return {name: slice(ends[i], ends[i + 1]) for i, (name, _) in enumerate(self.shapes)}

    @property
    def _size(self) -> int:
        return max(span.stop for span in self._spans.values())

    @property
    def cost(self) -> Cost:
        sizes, train = self.sizes, self.dataset.splits["train"]
        length = max(train.source.shape[1], train.tokens.shape[1])
        layers = sizes.encoder_layers + sizes.decoder_layers * (1.5 if sizes.encoder_layers else 1)
        per_token = layers * (10 * sizes.d_model + 2 * sizes.d_ff + 4 * sizes.heads * length) + 2 * len(
            sizes.output_ids
        )
        activations = int(self.batch_size * length * per_token)
        evaluation = 2**19 + 4 * self.beam * sizes.heads * self.dataset.longest**2
        step_seconds = 2e-9 * activations + self._size * (8e-11 * self.batch_size * length + 5e-9)
        return Cost(
            seconds=self.steps * step_seconds,
            compile_seconds=2 + 2 * layers,
            working_bytes=4 * (2 * max(activations, evaluation) + 6 * self._size),
            param_bytes=4 * self._size,
            cpu_lanes=max(1, min(16, 400_000 // activations)),
        )

    def data(self) -> Tree:
        splits = self.dataset.splits
        count = min(_CURVE_EXAMPLES, *(len(splits[name].tokens) for name in ("train", "validation")))

        def stacked(*arrays: NDArray[np.int32]) -> NDArray[np.int32]:
            width = max(array.shape[1] for array in arrays)
            return np.stack([np.pad(array[:count], ((0, 0), (0, width - array.shape[1]))) for array in arrays])

        # One shape for both, so that the model is compiled once for the curves.
        return {"splits": splits, "curves": jax.tree.map(stacked, splits["train"], splits["validation"])}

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
        return Network(self.sizes, Flags(*(settings[name] for name in Flags._fields)), named)

    def optimiser(self, traced: Tree) -> optax.GradientTransformation:
        return make_optimiser(self.optimiser_name, self._resolved(traced), self.steps, traced["trains"])

    def batch(self, step: Array, traced: Tree, data: Tree) -> tuple[Arrays, Array]:
        """Examples, and the stream for their dropout. Both follow from the seed and step alone, which pairs cells."""
        train, stream = data["splits"]["train"], noise.substream(traced["seed"], step)
        if self.batch_size < len(train.tokens):
            rows = noise.random_bits(noise.substream(stream, "rows"), (self.batch_size,)) % np.uint32(len(train.tokens))
            train = jax.tree.map(lambda x: jnp.asarray(x)[rows], train)
        return train, stream

    def loss(self, params: Array, batch: tuple[Any, Array], traced: Tree) -> Array:
        (source, tokens, targets), stream = batch
        is_padded = not all(array.all() for array in self.dataset.splits["train"][:2])
        network = dataclasses.replace(self._network(params, traced), stream=stream, is_padded=is_padded)
        logits = network.logits(source, tokens).reshape(targets.size, -1)
        losses = token_losses(logits, targets.ravel(), self.sizes.output_ids, self._resolved(traced)["label_smoothing"])
        return losses.sum() / (targets != PAD).sum()

    def monitor(self, params: Array, traced: Tree, data: Tree) -> Metrics:
        network = self._network(params, traced)
        both = jax.lax.map(lambda split: score_split(network, split), data["curves"])
        return {"loss": both["nll"][0]} | {f"validation_{name}": both[name][1] for name in _CURVES}

    def evaluate(self, params: Array, traced: Tree, data: Tree) -> Metrics:
        network, splits = self._network(params, traced), data["splits"]
        metrics = {
            f"validation_{name}": value
            for name, value in score_split(network, splits["validation"]).items()
            if name in _CURVES
        }
        for split in splits.keys() - {"train", "validation"}:
            scores = score_split(network, splits[split], self.beam, traced["settings"]["length_penalty"])
            metrics |= {name if split == "test" else f"{name}_{split}": value for name, value in scores.items()}
        return metrics

    def records(self, cell: TransformerCell, seeds: NDArray[np.uint32], outputs: Outputs) -> Runs:
        spans, task = self._spans, cell.task
        params = np.concatenate([outputs.params[:, spans[name]] for name in cell.tensors], axis=1)
        loss = outputs.curves["loss"][:, -1]
        diverged = ~np.isfinite(params).all(1) | ~np.isfinite(loss)
        names = [*task.metrics, *(f"validation_{name}" for name in _CURVES)]
        measured = {"loss": loss} | {name: outputs.metrics[name] for name in names}
        metrics = {name: np.where(diverged, np.float32("nan"), values) for name, values in measured.items()}
        # The metrics are float32 shares such as 495/500, which must not miss 0.99 by a rounding.
        margin = (metrics[task.metric] - task.threshold) * (-1 if task.lower_is_better else 1)
        return make_runs(
            {
                "seed": seeds,
                "diverged": diverged,
                "solved": margin >= -2e-7,
                "score": -metrics["validation_nll"],
                "metrics": metrics,
                "curves": outputs.curves,
                "params": params,
            }
        )

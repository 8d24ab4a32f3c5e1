"""What is particular to the user's own module in the training of a group of cells."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.typing import NDArray

from xorjax.core.tensors import packed, unpacked
from xorjax.engine.group import Params, Run
from xorjax.models.custom.module import FlatModule
from xorjax.models.custom.network import CACHED_ELEMENTS, CustomNetwork
from xorjax.models.network import batch_elements
from xorjax.training.batches import Batch
from xorjax.training.sequences import SequenceGroup


@dataclasses.dataclass(frozen=True, kw_only=True)
class CustomGroup(SequenceGroup):
    module: FlatModule

    def initial(self, cell: Any, seeds: NDArray[np.uint32]) -> NDArray[np.float32]:
        initial = np.zeros((len(seeds), self.size), np.float32)
        # One seed at a time, so that no run's start depends on how many there are.
        for row, seed in zip(initial, seeds, strict=True):
            for name, values in self.module.initial(seed, cell.parts[0].numbers).items():
                row[self.spans[name]] = packed(values).ravel()
        return initial

    def optimiser(self, run: Run) -> optax.GradientTransformation:
        """Rounds each parameter of half precision after every step, as Optax does. Its moments stay in float32."""
        dtypes = {name: self.module.stand_ins[name].dtype for name in self.module.roles}
        halves = {name: dtype for name, dtype in dtypes.items() if dtype.itemsize < 4}

        def rounded(updates: Any, params: Any) -> Any:
            stepped = {name: (params[name] + updates[name]).astype(dtype) for name, dtype in halves.items()}
            # Without the barrier, XLA may skip a conversion that is undone at once.
            stepped = jax.lax.optimization_barrier(stepped)
            return updates | {name: tensor.astype(jnp.float32) - params[name] for name, tensor in stepped.items()}

        optimiser = super().optimiser(run)
        return optax.chain(optimiser, optax.stateless(rounded)) if halves else optimiser

    def network(self, params: Params, run: Run, batch: Batch | None = None) -> CustomNetwork:
        keys = None
        if batch is not None:
            # Each example's key follows from its row in the whole batch, however many devices share that.
            rows = len(batch.examples[1])
            keys = jax.vmap(partial(jax.random.fold_in, jax.random.key(batch.stream)))(
                batch.part * rows + jnp.arange(rows)
            )
        ids, numbers = self.dataset.layout.output_ids, self.module.bound.select(run.settings["options"])
        tensors = {name: unpacked(params[name], array.dtype) for name, array in self.module.stand_ins.items()}
        return CustomNetwork(self.module, tensors, ids, numbers, keys, platform=self.platform)

    def activations_of_a_token(self, length: int) -> float:
        return self.module.activations_of_a_token

    @property
    def evaluation_elements(self) -> int:
        of_example = self.scoring.beam * self.dataset.longest * self.module.activations_of_a_token
        return int(max(batch_elements(CACHED_ELEMENTS, self.platform), of_example))

"""What the plain JAX peers share: each device trains an equal share of the runs, and on a CPU each core is a device."""

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from xorjax.core.platforms import use_every_core

BY_RUN = PartitionSpec("runs")


def set_up(platform):
    """Asks for full float32 products, as xorjax has, and gives a mesh of the devices that xorjax would use."""
    use_every_core()
    jax.config.update("jax_default_matmul_precision", "highest")
    return Mesh(np.array(jax.local_devices(backend=platform)), ("runs",))


def keys_over(mesh, runs):
    """A random key for each run, shared out among the devices."""
    return jax.device_put(jax.random.split(jax.random.key(0), runs), NamedSharding(mesh, BY_RUN))


def compiled(function, mesh, by_run, *shared, is_donated=False):
    """Compiles a function for these arguments. The first, like the result, has the runs on its first axis."""
    specs = (BY_RUN, *(PartitionSpec() for _ in shared))
    on_each_device = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=BY_RUN, check_vma=False)
    return jax.jit(on_each_device, donate_argnums=(0,) if is_donated else ()).lower(by_run, *shared).compile()

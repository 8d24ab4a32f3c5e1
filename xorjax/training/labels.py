"""Lets truth tables that differ only in their labels share compiled code, by making the labels an input of each run."""

from typing import Any

from xorjax.tasks.encoding import Arrays


def targets_of(data: Any) -> list[Any]:
    """Lists the targets of all the examples in a group's data."""
    return [leaf.targets for leaf in _flattened(data)[0] if isinstance(leaf, Arrays)]


def with_targets(data: Any, targets: list[Any]) -> Any:
    """Gives a group's data with other targets, listed as by `targets_of`."""
    (leaves, structure), remaining = _flattened(data), iter(targets)
    replaced = [leaf._replace(targets=next(remaining)) if isinstance(leaf, Arrays) else leaf for leaf in leaves]
    return structure.unflatten(replaced)


def _flattened(data: Any) -> tuple[list[Any], Any]:
    # Not at the top: a study's checks import this file, and do not wait for JAX.
    import jax

    return jax.tree.flatten(data, is_leaf=lambda node: isinstance(node, Arrays))

"""Compiling a network, running it so that no row's result depends on another, and storing it as named arrays."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

import jax
import numpy as np

from watchnext.numerics.types import Array

Tree = TypeVar("Tree")

_CHUNK_ROWS = {"cpu": 256}  # one user's pool, and small enough to stay in cache
_ACCELERATOR_CHUNK_ROWS = 16_384


def _get_compiler_options() -> dict[str, Any]:
    """XLA's CPU library writes out every broadcast that it sums, which makes attention five times slower."""
    options: dict[str, Any] = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
    try:
        jax.jit(lambda: 0).lower().compile(options)
    except jax.errors.JaxRuntimeError:  # a release of XLA without that library
        return {}
    return options


compile_function = partial(jax.jit, compiler_options=_get_compiler_options())


def get_named_leaves(tree: Any) -> dict[str, Array]:
    return {jax.tree_util.keystr(path): np.asarray(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}


def replace_leaves(template: Tree, leaves: Mapping[str, Array]) -> Tree:
    return jax.device_put(jax.tree.map_with_path(lambda path, _: leaves[jax.tree_util.keystr(path)], template))


def apply_in_chunks(function: Callable[[Tree, jax.Array], jax.Array], model: Tree, rows: Array) -> Array:
    """Outputs × rows, where `function` takes the model and inputs × rows.

    Every call has one shape. That compiles once, and fixes the order of each row's sums, which XLA picks by shape.
    """
    size = _CHUNK_ROWS.get(jax.default_backend(), _ACCELERATOR_CHUNK_ROWS)
    padded = np.zeros((max(-(-len(rows) // size), 1) * size, rows.shape[1]), np.float32)
    padded[: len(rows)] = rows
    chunks = np.ascontiguousarray(padded.reshape(-1, size, rows.shape[1]).transpose(0, 2, 1))
    leaves, structure = jax.tree.flatten(model)  # once, since it costs about as much as a chunk does
    return np.hstack([np.asarray(_apply(function, structure, leaves, chunk)) for chunk in chunks])[:, : len(rows)]


@partial(compile_function, static_argnums=(0, 1))
def _apply(function: Callable[..., jax.Array], structure: Any, leaves: list[jax.Array], chunk: jax.Array) -> jax.Array:
    return function(jax.tree.unflatten(structure, leaves), chunk)

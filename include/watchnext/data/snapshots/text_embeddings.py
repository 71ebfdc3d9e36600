"""Computes the `embedding` column of `videos` from `title` and `description`. Each distinct text is embedded once."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from watchnext.data.arrays import TEXT, combine_chunks, hash_ids
from watchnext.errors import InputError, SourceUnavailableError
from watchnext.extras import require_extra
from watchnext.hashing import compute_digest
from watchnext.numerics.progress import log_progress
from watchnext.numerics.threads import get_cpu_count
from watchnext.storage.integrity import CorruptArtifactError
from watchnext.storage.prefixes import TEXT_EMBEDDINGS_PREFIX
from watchnext.storage.store import Store

_TEXT_COLUMNS = ("title", "description")
_VECTOR = pa.large_list(pa.float32())
_CACHE_SCHEMA = pa.schema({"text_hash": pa.uint64(), "embedding": _VECTOR})
_TEXTS_PER_BATCH = 4096


def add_text_embeddings(videos: pa.Table | None, model: str, store: Store) -> pa.Table:
    """A video without text gets a null. The cache keeps only the texts of `videos`, under `model`."""
    names = [name for name in _TEXT_COLUMNS if videos is not None and name in videos.column_names]
    if videos is None or not names:
        raise InputError(
            "text_model is set, but `videos` has no `title` or `description`. Map one in source.videos, or unset it."
        )
    if "embedding" in videos.column_names:
        raise InputError("text_model is set, but `videos` has an `embedding` column. Remove one of the two.")
    parts = [videos[name].cast(TEXT).fill_null("") for name in names]
    texts = combine_chunks(pc.utf8_trim_whitespace(pc.binary_join_element_wise(*parts, pa.scalar("\n", TEXT))))
    distinct = pc.unique(texts.filter(pc.not_equal(texts, "")))
    key, hashes = f"{TEXT_EMBEDDINGS_PREFIX}/{compute_digest(model)}.parquet", pa.array(hash_ids(distinct))
    cache = _read_cache(store, key)
    is_missing = pc.invert(pc.is_in(hashes, combine_chunks(cache["text_hash"])))
    if len(missing := distinct.filter(is_missing)):
        added = pa.table([hashes.filter(is_missing), embed_texts(missing, model)], schema=_CACHE_SCHEMA)
        cache = pa.concat_tables([cache.filter(pc.is_in(cache["text_hash"], hashes)), added])
        store.write_table(key, cache)
        for other_key in set(store.find(TEXT_EMBEDDINGS_PREFIX)) - {key}:
            store.delete(other_key)
    rows = pc.index_in(hash_ids(texts), combine_chunks(cache["text_hash"]))
    return videos.append_column("embedding", combine_chunks(cache["embedding"].take(rows))) if len(distinct) else videos


def embed_texts(texts: pa.Array, model: str) -> pa.Array:
    """`model` is a Hugging Face repository or a directory, with `onnx/model.onnx` and its tokenizer's files."""
    require_extra("text", "fastembed", "text_model")
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    name = f"watchnext/{compute_digest(model)}"
    if all(known["model"] != name for known in TextEmbedding.list_supported_models()):
        TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=model), dim=0)
    try:
        directory = model if Path(model).is_dir() else None
        encoder = TextEmbedding(name, threads=get_cpu_count(), cuda=False, specific_model_path=directory)
    except Exception as error:  # fastembed and ONNX Runtime raise unrelated types
        raise SourceUnavailableError(
            f"Cannot load text_model {model}: {error} Give a Hugging Face repository that this worker can download, "
            "or a directory, with onnx/model.onnx and the tokenizer's files."
        ) from None
    # Texts of similar length share a batch, which saves padding.
    order = pc.sort_indices(pc.utf8_length(texts)).to_numpy()
    batches = np.array_split(order, -(-len(order) // _TEXTS_PER_BATCH))
    progress = log_progress(batches, len(batches), "Embedding text batches")
    vectors = np.vstack([np.stack([*encoder.embed(texts.take(rows).to_pylist())]) for rows in progress])
    # Half precision hides most of the rounding that depends on a text's batch.
    values = vectors[np.argsort(order)].astype(np.float16).astype(np.float32)
    return pa.LargeListArray.from_arrays(np.arange(len(values) + 1) * values.shape[1], values.ravel())


def _read_cache(store: Store, key: str) -> pa.Table:
    try:
        return store.read_table(key).cast(_CACHE_SCHEMA)
    except (FileNotFoundError, CorruptArtifactError):
        return _CACHE_SCHEMA.empty_table()

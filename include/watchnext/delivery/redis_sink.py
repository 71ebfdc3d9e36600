"""Keeps the served lists in one Redis hash. A delivery fills a staging hash, then renames it over the live one."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta

import pyarrow as pa
import pyarrow.compute as pc

from watchnext.delivery.batches import ListBatch, encode_videos_as_json
from watchnext.errors import InputError
from watchnext.extras import require_extra
from watchnext.records import SinkConnection
from watchnext.settings.integrations import SinkSettings

_STAGING_TTL = timedelta(hours=1)  # frees the memory of a killed delivery
_SOCKET_TIMEOUT_SECONDS = 60


class RedisSink:
    def __init__(self, settings: SinkSettings, connection: SinkConnection, feed: str) -> None:
        require_extra("redis", "redis", "A Redis sink")
        import redis

        try:
            self._client = redis.Redis.from_url(
                connection.url, socket_timeout=_SOCKET_TIMEOUT_SECONDS, **connection.options
            )
        except ValueError:
            raise InputError("A Redis sink's url must look like redis://HOST:PORT/DB or rediss://….") from None
        self._key = settings.key or f"watchnext:{feed}"
        self._staging_key = f"{{{self._key}}}:staging"  # the hash tag puts both keys in one cluster slot

    def has_lists(self) -> bool:
        with _translate_errors():
            return bool(self._client.exists(self._key))

    def replace_lists(self, batches: Iterable[ListBatch]) -> None:
        with _translate_errors():
            if self.has_lists() and not (
                self._client.type(self._key) == b"hash" and self._client.hexists(self._key, "")
            ):
                raise InputError(f"The Redis key {self._key} holds other data. Delete it, or set the sink's `key`.")
            self._client.unlink(self._staging_key)
            list_count = sum(self._stage_batch(batch, videos) for batch, videos in encode_videos_as_json(batches))
            self._client.persist(self._staging_key)
            if (staged_count := self._client.hlen(self._staging_key)) != list_count:
                self._client.unlink(self._staging_key)
                raise OSError(
                    f"Redis kept {staged_count} of {list_count} lists, so they did not replace the earlier ones. "
                    "Raise its maxmemory to hold two sets of lists"
                )
            # UNLINK frees the old hash in the background. RENAME alone would block every reader while it does.
            transaction = self._client.pipeline(transaction=True)
            transaction.unlink(self._key)
            transaction.rename(self._staging_key, self._key)
            transaction.execute()

    def close(self) -> None:
        self._client.close()

    def _stage_batch(self, batch: ListBatch, videos: pa.Array) -> int:
        prefix = f'{{"day":"{batch.day}","model_version":{batch.model_version},"videos":'
        values = pc.binary_join_element_wise(prefix, videos, "}", "")
        fields, values = (column.cast(pa.binary()).to_pylist() for column in (batch.user_ids, values))
        pipeline = self._client.pipeline(transaction=False)
        pipeline.hset(self._staging_key, mapping=dict(zip(fields, values, strict=True)))
        pipeline.expire(self._staging_key, _STAGING_TTL)
        pipeline.execute()
        return len(fields)


@contextmanager
def _translate_errors() -> Iterator[None]:
    import redis

    try:
        yield
    except redis.RedisError as error:
        # A pipeline's error quotes its command, and with it user ids.
        raise ConnectionError(f"Redis: {str(error).rpartition('caused error: ')[2].rstrip('.')}") from None

"""The set of erased users, identified by keyed hashes of their ids."""

import hmac
from dataclasses import dataclass, field

from watchnext.hashing import compute_digest


def apply_key(key: bytes, id_digest: str) -> str:
    """HMAC over the unkeyed digest, so that a migration can convert stored digests without knowing the ids."""
    return hmac.digest(key, id_digest.encode(), "sha256")[:16].hex()


@dataclass(frozen=True)
class ErasedUsers:
    key: bytes = field(default=b"", repr=False)
    hashes: frozenset[str] = frozenset()

    def hash_id(self, user_id: str) -> str:
        return apply_key(self.key, compute_digest(user_id.encode()))

    def __contains__(self, user_id: str) -> bool:
        return bool(self.hashes) and self.hash_id(user_id) in self.hashes

    def __len__(self) -> int:
        return len(self.hashes)

    def __sub__(self, other: "ErasedUsers") -> "ErasedUsers":
        return ErasedUsers(self.key, self.hashes - other.hashes)

    @property
    def fingerprint(self) -> str:
        return compute_digest(sorted(self.hashes))


NO_ERASED_USERS = ErasedUsers()

"""Detects and redacts passwords and tokens in URLs and error messages."""

import re
from collections.abc import Iterable

_NAMED_SECRET = r"(?i)(passw(?:or)?d|pwd|secret\w*|token|signature|\bsig|api_?key)(=|%3d)\S+"


def contains_secret(url: str) -> bool:
    return bool(re.search(r"://[^/]*:.*@", url) or re.search(_NAMED_SECRET, url))


def redact_secrets(text: str, known_secrets: Iterable[object] = ()) -> str:
    """Hide `known_secrets`, passwords, and the query of a URL, which may contain a token."""
    for secret in known_secrets:
        if isinstance(secret, str) and secret:
            text = text.replace(secret, "***")
    text = re.sub(_NAMED_SECRET, r"\1\2***", re.sub(r":(?!//).*@", ":***@", text))
    return re.sub(r"(://[^?\s]*)\?\S*", r"\1", text)

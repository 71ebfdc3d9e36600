import pytest

for package in ("jax", "equinox", "optax"):
    pytest.importorskip(package, reason="needs the extra: pip install '.[neural]'")

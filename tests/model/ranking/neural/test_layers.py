import equinox as eqx
import jax
import numpy as np
import optax
import pytest
from scipy.special import softmax

from watchnext.model.ranking.neural.encoding import Encoding
from watchnext.model.ranking.neural.layers import CrossDivision, Dense, HeterogeneousAttention


def fit_encoding(*columns, bins=8, categorical=False):
    return Encoding.fit(np.column_stack(columns).astype(np.float32), np.full(len(columns), categorical), bins)


def encode_bins(encoding, values):
    return np.asarray(jax.jit(Encoding.encode_bins)(encoding, np.array([values], np.float32)))[0].T


def test_encoding_of_a_number_fills_the_lower_bins_and_is_invertible():
    encoding = fit_encoding(np.repeat([0, 1, 3, 7], 100), bins=3)
    assert encode_bins(encoding, [2, -50, 1e30, np.nan]).tolist() == [
        [1, 0.5, 0, 0],
        [0] * 4,
        [1, 1, 1, 0],
        [0, 0, 0, 1],
    ]
    values = np.linspace(0, 7, 29)
    assert encode_bins(encoding, values)[:, :-1] @ [1, 2, 4] == pytest.approx(values, abs=1e-5)


def test_encoding_of_a_category_fills_only_its_bin():
    encoding = fit_encoding(np.repeat([40, 7, 0], [3, 2, 1]), bins=4, categorical=True)
    assert encode_bins(encoding, [7, 0, 41]).tolist() == [[0, 1, 0, 0, 0], [0, 0, 1, 0, 0], [0] * 5]


def test_encoding_drops_constant_features_and_divides_only_by_counts():
    count = np.arange(100.0)
    encoding = fit_encoding(np.ones(100), np.full(100, np.nan), count - 50, count)
    assert (encoding.columns.tolist(), encoding.counts.tolist()) == ([2, 3], [1])
    none, three, nineteen, huge = encoding.scale_counts(np.tile(np.float32([np.nan, 3, 19, 1e30]), (4, 1)))[0]
    assert (three / none, nineteen / three) == pytest.approx((4, 5))
    assert huge < 2


def test_cross_division_without_numerators_equals_dcn():
    rng = np.random.default_rng(0)
    layer, x = CrossDivision(rng, 8, 3), rng.uniform(0.1, 2, (8, 5))
    with jax.enable_x64():
        assert np.asarray(layer(x)) == pytest.approx(x + x * (layer.up.weight @ (layer.down.weight @ x)), abs=1e-12)


def test_cross_division_learns_a_quotient_that_products_cannot():
    x = np.exp(np.random.default_rng(0).uniform(-2, 1, (4, 256))).astype(np.float32)
    adam = optax.adam(optax.cosine_decay_schedule(0.05, 1500))

    def compute_error(model):
        return ((model[1](model[0](x))[0] - x[2] / x[3]) ** 2).mean()

    def step(_, state):
        updates, adam_state = adam.update(jax.grad(compute_error)(state[0]), state[1])
        return optax.apply_updates(state[0], updates), adam_state

    def compute_trained_error(denominators):
        rng = np.random.default_rng(1)
        model = CrossDivision(rng, 4, denominators), Dense(rng, 4, 1)
        return jax.jit(lambda model: compute_error(jax.lax.fori_loop(0, 1500, step, (model, adam.init(model)))[0]))(
            model
        )

    assert compute_trained_error(2) < compute_trained_error(0) / 100


def test_attention_with_tied_weights_equals_self_attention():
    rng, tokens, width = np.random.default_rng(0), 5, 8
    untied = HeterogeneousAttention(rng, tokens, tokens, width)
    tied, x = jax.tree.map(lambda leaf: leaf[:1].repeat(tokens, 0), untied), rng.standard_normal((tokens, width))

    def normalize(values):
        return (values - values.mean(1, keepdims=True)) / np.sqrt(values.var(1, keepdims=True) + 1e-5)

    def project(dense, values):
        return values @ dense.weight[0].T

    q, k, v = (np.split(project(dense, normalize(x)), 2, axis=1) for dense in (tied.queries, tied.keys, tied.values))
    y = x + project(tied.merge, np.hstack([softmax(q[h] @ k[h].T / 2, axis=1) @ v[h] for h in range(2)]))
    with jax.enable_x64():
        first, second = tied.feed_forward.layers
        expected = y + project(second, np.asarray(jax.jit(jax.nn.gelu)(project(first, normalize(y)))))
        apply = eqx.filter_jit(lambda layer: layer(x[..., None])[..., 0])
        assert np.asarray(apply(tied)) == pytest.approx(expected, abs=1e-9)
        assert np.abs(apply(untied) - expected).max() > 0.1

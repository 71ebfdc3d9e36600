import pytest

from watchnext.errors import InputError
from watchnext.pipeline.compatibility import validate_model_settings
from watchnext.settings import load_settings


def test_override_parses_toml_or_bare_word_and_takes_precedence(tmp_path):
    (file := tmp_path / "feed.toml").write_text("\ufeffhorizon_days = 5\n[training]\nleaves = 8\n")
    settings = load_settings(file, ["horizon_days=2", "ranker=tag_rule", 'features.video_columns=["a"]'])
    assert (settings.horizon_days, settings.ranker, settings.features.video_columns) == (2, "tag_rule", ("a",))
    assert settings.training.leaves == 8


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("horizon_day=2", "Did you mean horizon_days"),
        ("horizon_days=0", "greater than or equal to 1"),
        ("horizon_days", "KEY=VALUE"),
        ("ranker=lightbgm", "Did you mean lightgbm"),
        ("candidates.quotas.magic=1", "there is no 'magic'"),
        ("candidates.pool_size=50", "no larger than candidates.pool_size"),
        ("features.video_columns=views", "expected a list"),
        ("timezone=Mars/Olympus", "IANA"),
    ],
)
def test_invalid_setting_raises_with_its_fix(override, message):
    with pytest.raises(InputError, match=message):
        validate_model_settings(load_settings(overrides=[override]).model_settings)


def test_settings_hash_depends_only_on_model_settings():
    default_hash = load_settings().hash
    assert load_settings(overrides=["operations.retries=9"]).hash == default_hash
    assert load_settings(overrides=["seed=1"]).hash != default_hash

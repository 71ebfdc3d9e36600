from tests.support.registry import create_spec
from watchnext.records import TrainingSpec


def test_training_spec_parses_the_xcom_of_the_first_release():
    spec = create_spec(1)
    values = spec.model_dump(mode="json")
    values["recipe"] = values.pop("model_settings")
    assert TrainingSpec.model_validate(values) == TrainingSpec.model_validate_json(spec.model_dump_json()) == spec

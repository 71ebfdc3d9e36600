"""Settings of an A/B experiment."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, StringConstraints, ValidationError, model_validator

from watchnext.hashing import compute_digest
from watchnext.settings.model import ModelSettings
from watchnext.settings.section import Section
from watchnext.settings.source import TableSettings

MAIN_ARM = "main"  # the feed's own lists, served to users outside an experiment

Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,59}$")]


class ArmSettings(Section):
    share: float = Field(gt=0, lt=1, description="Share of the users; the arms' shares add up to 1.")
    settings: dict[str, Any] = Field({}, description="Model settings that differ from the feed's own.")
    incumbent: bool = Field(False, description="Serve the lists of source.incumbent, in place of a model's.")

    def apply_to(self, model_settings: ModelSettings) -> ModelSettings:
        return ModelSettings.model_validate(
            _merge_recursively(model_settings.model_settings.model_dump(), self.settings)
        )

    def is_met_by(self, stored_settings: dict[str, Any]) -> bool:
        """Whether a model was trained under every setting that this arm names."""
        try:
            model_settings = ModelSettings.model_validate(stored_settings)
            return self.apply_to(model_settings) == model_settings
        except ValidationError:
            return False


class AnalysisSettings(Section):
    days: int = Field(14, ge=1, le=180, description="Planned length of a read. Its intervals allow one look a day.")
    alpha: float = Field(0.05, gt=0, le=0.2, description="Chance of a false verdict, over all looks and arms.")
    smallest_effect: float = Field(
        0.05, gt=0, le=10, description="Smallest lift that matters. A read is flat only once it could have found it."
    )
    population: Literal["assigned", "exposed"] = Field(
        "assigned", description="Who counts: all `assigned` users, or those `exposed` to a list by `watchnext serve`."
    )
    cuped_days: int = Field(
        14, ge=0, le=365, description="Days before the experiment that adjust each user's totals; 0 turns that off."
    )


class ExperimentSettings(Section):
    name: Name | None = Field(None, description="Names the experiment and seeds its split. Without it, none runs.")
    arms: dict[Name, ArmSettings] = Field(
        {}, max_length=10, description="Each arm's `share` and `settings`, by name. The first is the control."
    )
    assignments: TableSettings | None = Field(
        None, description="A table of the source, with `user_id` and `arm`, that assigns users in place of the hash."
    )
    analysis: AnalysisSettings = AnalysisSettings()

    @model_validator(mode="after")
    def _validate_arms(self) -> Self:
        if self.name is None and not self.arms:
            return self
        if self.name is None or len(self.arms) < 2:
            raise ValueError("an experiment needs a name and at least two arms; see docs/experiments.md")
        if MAIN_ARM in self.arms:
            raise ValueError(f"the arm name {MAIN_ARM} is taken by the feed's own lists; choose another")
        if not math.isclose(total := sum(self.shares.values()), 1, abs_tol=1e-6):
            raise ValueError(f"the arms' shares add up to {total:g}; make that 1")
        return self

    @property
    def shares(self) -> dict[str, float]:
        return {name: arm.share for name, arm in self.arms.items()}

    @property
    def split(self) -> str:
        """Hash of every setting that affects the assignment of users to arms."""
        return compute_digest(
            [self.name, list(self.shares.items()), self.assignments and self.assignments.model_dump()]
        )

    def build_model_settings_by_arm(self, feed: ModelSettings) -> dict[str, ModelSettings]:
        """The model settings of each arm that differs from the feed."""
        all_model_settings = {}
        for name, arm in self.arms.items():
            try:
                all_model_settings[name] = arm.apply_to(feed)
            except ValidationError as error:
                problem = error.errors()[0]
                key = ".".join(map(str, ("experiment.arms", name, "settings", *problem["loc"])))
                is_unknown = problem["type"] == "extra_forbidden"
                message = "no model has this setting" if is_unknown else problem["msg"].removeprefix("Value error, ")
                raise ValueError(f"{key}: {message}") from None
        return {
            name: model_settings
            for name, model_settings in all_model_settings.items()
            if model_settings != feed.model_settings
        }


def _merge_recursively(base: Any, changes: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {key: _merge_recursively(base.get(key), value) for key, value in changes.items()}

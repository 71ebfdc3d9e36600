"""The base of every settings table."""

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    # An unknown key is a typo, and a typo that is ignored silently runs on defaults.
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

"""Settings of the systems that receive a feed's lists and models."""

from typing import Annotated, Literal, Self

from pydantic import Field, StringConstraints, model_validator

from watchnext.settings.section import Section

SinkName = Annotated[str, StringConstraints(pattern=r"^[a-z][a-z0-9_]{0,39}$")]


class SinkSettings(Section):
    type: Literal["parquet", "sql", "redis"] = Field(description="The kind of store.")
    connection_id: str | None = Field(None, description="The Airflow connection to the store.")
    url: str | None = Field(
        None,
        repr=False,
        description="For `parquet`, the file's fsspec URL. Else a SQLAlchemy or Redis URL, instead of a connection.",
    )
    table: str = Field("watchnext_lists", min_length=1, description="For `sql`: TABLE or SCHEMA.TABLE.")
    key: str | None = Field(None, min_length=1, description="For `redis`: the hash's key; `watchnext:FEED` by default.")

    @model_validator(mode="after")
    def _validate_destination(self) -> Self:
        if self.type == "parquet" and not (self.url or "").endswith(".parquet"):
            raise ValueError("a parquet sink needs a url that ends with .parquet")
        if self.type != "parquet" and bool(self.url) == bool(self.connection_id):
            raise ValueError(f"a {self.type} sink needs either connection_id or url")
        return self


class MlflowSettings(Section):
    tracking_uri: str | None = Field(None, repr=False, description="Logs each run to this MLflow server or store.")
    experiment: str | None = Field(None, description="The MLflow experiment; `watchnext-FEED` by default.")

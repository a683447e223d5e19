"""A job's settings, validated."""

import difflib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

Mode = Literal["observe", "gpu-red", "gpu-realloc", "cpu-slosh"]
Aggregate = Literal["sum", "max", "last"]
_Watts = Annotated[float, Field(gt=0)]
_PAPERS_KNOBS = {"sample_every", "window", "max_inc_w", "aggregate"}


class ConfigError(ValueError):
    """A setting is unknown, has the wrong type, or asks for the impossible."""


class Config(BaseModel):
    """A job's settings: immutable, and valid if it exists. docs/settings.md explains each."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    mode: Mode = "observe"
    name: Annotated[str, Field(min_length=1)] | None = None
    policy: Literal["adaptive", "lit-silicon"] = "adaptive"
    budget_w: _Watts | None = None
    node_budget_w: _Watts | None = None
    min_cap_w: _Watts | None = None
    max_cap_w: _Watts | None = None
    max_slosh_w: _Watts = 20.0
    max_slowdown: Annotated[float, Field(ge=0, lt=1)] = 0.005
    warmup_steps: Annotated[int, Field(ge=0)] = 50
    sample_every: Annotated[int, Field(ge=1)] = 10
    window: Annotated[int, Field(ge=1)] = 3
    max_inc_w: _Watts = 15.0
    aggregate: Aggregate = "sum"
    require_control: bool = False
    devices: Literal["auto", "simulated"] = "auto"

    def __init__(self, /, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise ConfigError("; ".join(map(_explain, error.errors()))) from None
        if self.policy != "lit-silicon" and (knobs := self.model_fields_set & _PAPERS_KNOBS):
            raise ConfigError(
                f"{min(knobs)} is a knob of the paper's rule, and the policy is {self.policy}; "
                "remove it, or set policy to lit-silicon"
            )
        if self.min_cap_w and self.max_cap_w and self.min_cap_w > self.max_cap_w:
            raise ConfigError(
                f"min_cap_w={self.min_cap_w:g} is above max_cap_w={self.max_cap_w:g}; "
                "lower the first or raise the second"
            )

    @field_validator("*", mode="before")
    @classmethod
    def _unwrap_scalar(cls, value: Any) -> Any:
        # Tune's search spaces yield NumPy scalars, which strict validation would refuse.
        return value.item() if getattr(value, "shape", None) == () else value

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Config":
        """Read settings from a YAML file."""
        try:
            settings = yaml.safe_load(Path(path).read_bytes())
        except OSError as error:
            raise ConfigError(f"{path}: cannot read the config: {error.strerror}") from None
        except yaml.YAMLError as error:
            raise ConfigError(f"{path}: not valid YAML: {' '.join(str(error).split())}") from None
        if settings is None:
            return cls()
        if not isinstance(settings, dict):
            raise ConfigError(f"{path}: expected `key: value` lines, such as `mode: gpu-red`")
        try:
            return cls(**{str(key): value for key, value in settings.items()})
        except ConfigError as error:
            raise ConfigError(f"{path}: {error}") from None


def with_changes(config: Config, **changes: Any) -> Config:
    """A validated copy of `config` with some settings replaced."""
    return Config(**{**config.model_dump(exclude_unset=True), **changes})


def _explain(error: Mapping[str, Any]) -> str:
    key = str(error["loc"][0])
    if error["type"] != "extra_forbidden":
        return f"{key}={error['input']!r} {error['msg'].partition(' ')[2]}"
    if close := difflib.get_close_matches(key, Config.model_fields, n=1):
        return f"unknown setting {key!r} (did you mean {close[0]!r}?)"
    return f"unknown setting {key!r} (the settings are {', '.join(Config.model_fields)})"

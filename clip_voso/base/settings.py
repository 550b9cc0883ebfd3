"""Recipes: typed settings that come from a name or a TOML file, and that flags can override."""

import math
import tomllib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import tomli_w

from clip_voso.base.errors import VosoError, unknown

RECIPE_VERSION = 1


def setting(
    default: Any, help: str, *, choices: tuple[str, ...] = (), positive: bool = False, most: float = math.inf
) -> Any:
    """A recipe field. Numbers are never negative, and not zero either if `positive`."""
    return field(default=default, metadata={"help": help, "choices": choices, "positive": positive, "most": most})


@dataclass(frozen=True, kw_only=True)
class Settings:
    built_in: ClassVar[Mapping[str, Mapping[str, Any]]] = {}

    def __post_init__(self) -> None:
        for spec in fields(self):
            value = _checked(spec.name, getattr(self, spec.name), spec.default, spec.metadata)
            object.__setattr__(self, spec.name, value)

    def override(self, values: Mapping[str, Any]) -> Self:
        names = [spec.name for spec in fields(self)]
        values = {key.lower().replace("-", "_"): value for key, value in values.items()}
        for key in values:
            if key not in names:
                raise unknown("recipe key", key, names)
        return replace(self, **values)

    @classmethod
    def resolve(cls, recipe: str, **overrides: Any) -> Self:
        """A built-in recipe or a TOML file, with `overrides` on top."""
        if recipe in cls.built_in:
            return cls().override({**cls.built_in[recipe], **overrides})
        if not Path(recipe).is_file():
            raise unknown("recipe", recipe, [*cls.built_in, "a TOML file"])
        try:
            values = tomllib.loads(Path(recipe).read_text(encoding="utf-8-sig"))
            if values.pop("version", RECIPE_VERSION) != RECIPE_VERSION:
                raise VosoError("its version is newer than this clip-voso reads; upgrade clip-voso")
            base = str(values.pop("base", "voso"))
            if base not in cls.built_in:
                raise unknown("base recipe", base, cls.built_in)
            for key in ("loss", "score"):
                if ":" in str(values.get(key)) and key not in overrides:
                    raise VosoError(f"a file may not name code to run; pass --{key} {values[key]}")
            from_file = cls.resolve(base).override(values)
        except (VosoError, ValueError) as error:
            raise VosoError(f"{recipe}: {error}") from error
        return from_file.override(overrides)

    def to_toml(self) -> str:
        return tomli_w.dumps({"version": RECIPE_VERSION, **asdict(self)})


def _checked(name: str, value: Any, default: Any, rules: Mapping[str, Any]) -> Any:
    if isinstance(default, tuple):
        if not isinstance(value, list | tuple) or len(value) != len(default):
            raise VosoError(f"{name} must be {len(default)} numbers, not {value!r}")
        return tuple(_checked(name, item, default[0], rules) for item in value)
    if type(default) is float and type(value) is int:
        value = float(value)
    if type(value) is not type(default):
        raise VosoError(f"{name} must be of type {type(default).__name__}, not {value!r}")
    if rules["choices"] and value not in rules["choices"]:
        raise unknown(name, value, rules["choices"])
    if type(value) in (int, float):
        if not math.isfinite(value) or value < 0 or (rules["positive"] and value == 0):
            raise VosoError(f"{name} must be {'above' if rules['positive'] else 'at least'} 0, not {value}")
        if value > rules["most"]:
            raise VosoError(f"{name} must be at most {rules['most']}, not {value}")
    return value

"""Override the fields of a recipe with `--set NAME=VALUE`. A field's annotation defines its valid values."""

import dataclasses
import typing
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from signs_and_steering.console import UserError

# Numeric field types, each annotated with its minimum and maximum.
Probability = Annotated[float, 0, 1]
Fraction = Annotated[float, 0, 0.9]
NonNegativeFloat = Annotated[float, 0, 1000]
PositiveFloat = Annotated[float, 0.01, 1000]
NonNegativeInt = Annotated[int, 0, 1_000_000]
PositiveInt = Annotated[int, 1, 1_000_000]
Range = Annotated[tuple[NonNegativeFloat, NonNegativeFloat], "a minimum and a maximum"]


def parse_overrides(recipe: Any, assignments: list[str]) -> dict[str, Any]:
    """Parse NAME=VALUE `assignments` into validated values for the fields of `recipe`."""
    field_types = {field.name: field.type for field in dataclasses.fields(recipe)}
    overrides: dict[str, Any] = {}
    for assignment in assignments:
        name, _, text = map(str.strip, assignment.partition("="))
        if name not in field_types:
            raise UserError(f"this recipe has no setting {name!r}. Its settings are: {', '.join(field_types)}")
        if name in overrides:
            raise UserError(f"{name} is set twice")
        try:
            overrides[name] = _parse_value(text, field_types[name])
        except ValueError:
            raise UserError(f"--set {assignment}: {name} takes {_describe_type(field_types[name])}") from None
    return overrides


def reject_overrides(overrides: dict[str, Any], unused_fields: Iterable[str], reason: str) -> None:
    """Raise UserError if `overrides` sets one of `unused_fields`, which this run would ignore."""
    for name in unused_fields:
        if name in overrides:
            raise UserError(f"{name} cannot be set, because {reason}")


def isolate_augmentations(recipe: Any, neutral_values: dict[str, Any]) -> dict[str, Any]:
    """Return a variant of `recipe` for each of its augmentations alone, and one named "none" without any.

    A Probability field is disabled by 0, and any other by its entry in `neutral_values`.
    """
    probability_fields = [field.name for field in dataclasses.fields(recipe) if field.type is Probability]
    disabled = {name: value for name, value in neutral_values.items() if hasattr(recipe, name)}
    disabled |= dict.fromkeys(probability_fields, 0)
    variants = {"none": dataclasses.replace(recipe, **disabled)}
    for name in disabled:
        if getattr(recipe, name) != disabled[name]:
            value = 1 if name in probability_fields else getattr(recipe, name)
            variants[name] = dataclasses.replace(variants["none"], **{name: value})
    return variants


def _parse_value(text: str, field_type: Any) -> Any:
    origin, type_args = typing.get_origin(field_type), typing.get_args(field_type)
    if origin is typing.Union:
        return None if text.lower() == "none" else _parse_value(text, type_args[0])
    if field_type is Range:
        minimum, maximum = _parse_value(text, type_args[0])
        if minimum <= maximum:
            return minimum, maximum
    elif origin is tuple:
        items = text.strip("()[]").split(",")
        if type_args[-1] is ... or len(items) == len(type_args):
            return tuple(_parse_value(item.strip(), type_args[0]) for item in items)
    elif origin is Annotated:
        number_type, minimum, maximum = type_args
        if minimum <= number_type(text) <= maximum:
            return number_type(text)
    elif origin is Literal and text in type_args:
        return text
    elif field_type is bool and text.lower() in ("true", "false", "1", "0"):
        return text.lower() in ("true", "1")
    raise ValueError(text)


def _describe_type(field_type: Any) -> str:
    origin, type_args = typing.get_origin(field_type), typing.get_args(field_type)
    if origin is typing.Union:
        return f"{_describe_type(type_args[0])}, or none"
    if field_type is Range:
        return f"{type_args[1]}: {_describe_type(type_args[0])}"
    if origin is tuple:
        count = "one or more" if type_args[-1] is ... else len(type_args)
        return f"{count} comma-separated values, each {_describe_type(type_args[0])}"
    if origin is Annotated:
        number_type, minimum, maximum = type_args
        return f"{'an integer' if number_type is int else 'a number'} from {minimum:,} to {maximum:,}"
    return " or ".join(type_args) if origin is Literal else "true or false"

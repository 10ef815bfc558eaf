"""What must change in a wrapped model's settings for its K samples to be independent."""

import warnings
from collections.abc import Mapping
from typing import Any

from routing_core.errors import DependentSamplesError
from routing_core.options import LocalOptions, RoutingOptions

SAMPLING_TEMPERATURE = 0.7
# Below this, samples repeat each other often enough that their agreement flatters the answer.
_LOWEST_TEMPERATURE = 0.5
_LOWEST_TOP_P = 0.5

_NESTED: tuple[str, ...] = (
    "model_kwargs",
    "additional_kwargs",
    "extra_body",
    "generation_config",
    "options",
    "generate_kwargs",
)
_NESTED += ("pipeline_kwargs", "additional_model_request_fields")
_LENGTH_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens", "num_predict")


def changes_for(settings: Mapping[str, Any], options: RoutingOptions) -> dict[str, Any]:
    """New values for a model's fields or a call's arguments.

    Only what is already set is touched, since some models reject a temperature altogether.
    """
    changes: dict[str, Any] = {}
    for name, value in settings.items():
        if name in _NESTED and isinstance(value, Mapping):
            if inner := changes_for(value, options):
                changes[name] = applied(value, inner)
        elif name == "temperature" and isinstance(value, int | float):
            wanted = temperature_for(value, options)
            changes |= {name: wanted} if wanted != value else {}
        elif name in _LENGTH_LIMITS and isinstance(value, int) and options.tokens_per_path:
            changes[name] = options.tokens_per_path
        elif options.k > 1 and _fixes_output(name, value):
            changes[name] = True if name == "do_sample" else None
    return changes


def applied(settings: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments with their changes made; a change to None removes the argument."""
    return {
        name: value for name, value in {**settings, **changes}.items() if changes.get(name, 0) is not None
    }


def temperature_for(own: float | None, options: RoutingOptions) -> float | None:
    if options.temperature is not None and (options.temperature > 0 or options.k == 1):
        return options.temperature
    too_low = options.temperature == 0 or (own is not None and own < _LOWEST_TEMPERATURE)
    return SAMPLING_TEMPERATURE if too_low and options.k > 1 else own


def _fixes_output(name: str, value: Any) -> bool:
    if name in ("seed", "random_seed"):
        return isinstance(value, int) and value >= 0
    if name == "top_p":
        return isinstance(value, int | float) and value < _LOWEST_TOP_P
    return (name == "top_k" and value == 1) or (name == "do_sample" and value is False)


def settings_for(fields: Mapping[str, Any], options: RoutingOptions) -> tuple[dict[str, Any], dict[str, Any]]:
    """For a model with these fields: the changes to make on a copy, and what to pass with each call."""
    changes = changes_for(fields, options)
    arguments: dict[str, Any] = {}
    if options.temperature is not None:
        (changes if "temperature" in fields else arguments)["temperature"] = temperature_for(None, options)
    if limit := options.tokens_per_path:
        # Some models have two names for the limit, and send the one that is set.
        names = sorted((name for name in _LENGTH_LIMITS if name in fields), key=lambda n: fields[n] is None)
        (changes if names else arguments)[names[0] if names else "max_tokens"] = limit
    return changes, arguments


def too_narrow(settings: Mapping[str, Any]) -> list[str]:
    """Users give a temperature near 0 out of habit, and copies of one reply would look unanimous."""
    sampling = {name: settings[name] for name in ("temperature", "top_p") if name in settings}
    return list(changes_for(sampling, RoutingOptions()))


def sampling_options(given: LocalOptions, call: Mapping[str, Any]) -> LocalOptions:
    """For a model class that stands in for another."""
    options = given.as_options(LocalOptions, **call)
    narrow = too_narrow(vars(options)) if options.k > 1 else []
    return options.model_copy(update={name: LocalOptions.model_fields[name].default for name in narrow})


def warn_of_repeats(options: LocalOptions) -> None:
    """No error, because decoding greedily is how the effect of latent noise alone is studied."""
    if options.k > 1 and too_narrow(vars(options)):
        warnings.warn(
            f"At temperature={options.temperature} and top_p={options.top_p} the paths mostly repeat each "
            "other, so their agreement overstates the confidence. Leave both unset.",
            stacklevel=1,
        )


def require_independent(name: str, settings: Mapping[str, Any], options: RoutingOptions) -> None:
    """For a model that is out of reach, so that its settings cannot be changed on a copy."""
    if fixed := changes_for(settings, RoutingOptions(k=options.k)):
        raise DependentSamplesError(
            f"{name} runs inside a function with {', '.join(fixed)} fixed, so its samples would repeat each "
            "other. Let it sample, or wrap the model itself."
        )

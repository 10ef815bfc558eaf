"""What loading any model needs: a device, its files, and a clear error without them."""

import contextlib
import re
from collections.abc import Iterator

import huggingface_hub
import torch

from routing_core.errors import ModelLoadError

_HUB_SECONDS = 5


def pick_device(name: str | None = None) -> torch.device:
    found = torch.accelerator.current_accelerator(check_available=True)
    if name is None:
        return found or torch.device("cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        raise ModelLoadError(f"device={name!r} is not a device; use 'cpu', 'cuda' or 'mps'.") from None
    if device.type != "cpu" and (found is None or found.type != device.type):
        raise ModelLoadError(f"device={name!r} is not available on this machine.")
    return device


@contextlib.contextmanager
def explaining_failure(name: str) -> Iterator[None]:
    try:
        yield
    except ModelLoadError:
        raise
    except (OSError, ValueError) as error:
        cause = " ".join(str(error).split())[:400]
        raise ModelLoadError(f"Cannot load {name!r} from the hub or a folder: {cause}") from error


def cache_only(name: str) -> bool:
    """Whether a model is cached and the hub is out of reach, which it would retry for minutes."""
    is_hub_name = re.fullmatch(r"\w[\w.-]*(?:/\w[\w.-]*)?", name)
    if not (is_hub_name and isinstance(huggingface_hub.try_to_load_from_cache(name, "config.json"), str)):
        return False
    try:
        huggingface_hub.get_session().head(huggingface_hub.constants.ENDPOINT, timeout=_HUB_SECONDS)
    except Exception:  # The hub's HTTP library, and so its errors, differ between versions.
        return True
    return False

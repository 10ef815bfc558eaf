"""The message for a framework that is not installed."""

from importlib.util import find_spec


def require(module: str, extra: str) -> None:
    try:
        found = find_spec(module)
    except ModuleNotFoundError:
        found = None
    if found is None:
        raise ImportError(f'{module} is not installed. Run: pip install "langchain-routing[{extra}]"')

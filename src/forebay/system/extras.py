"""Checks that an optional extra is installed, and says how to install it."""

from importlib.util import find_spec

from forebay.errors import ConfigurationError


def require_extra(extra: str, modules: tuple[str, ...], reason: str) -> None:
    if not all(map(find_spec, modules)):
        advice = f"Install Forebay with its extra {extra}, which in a clone is: pip install '.[{extra}]'"
        raise ConfigurationError(f"{reason} {advice}")

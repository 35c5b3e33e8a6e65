"""Checks that an optional extra is installed, and says how to install it."""

from importlib.util import find_spec

from forebay.errors import ConfigurationError


def require_extra(extra: str, modules: tuple[str, ...], reason: str) -> None:
    if not all(map(find_spec, modules)):
        raise ConfigurationError(f"{reason} In Forebay's checkout, run: pip install '.[{extra}]'")

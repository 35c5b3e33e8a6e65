"""A run's messages speak of a command, its flags and local files. This puts them into other words."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from forebay.errors import ConfigurationError, InputError, QueueError


@contextmanager
def reworded_errors(reworded: Callable[[str], str]) -> Iterator[None]:
    try:
        yield
    except (ConfigurationError, InputError, QueueError) as error:
        error.args = (reworded(str(error)),)
        raise


def for_python(switches: Iterable[str], others: Iterable[str]) -> Callable[[str], str]:
    """Return a function that has a message speak of a call with these keywords."""
    words = {flag_of(name): f"{name}=True" for name in switches} | {flag_of(name): f"{name}=" for name in others}
    words["--no-quotes"] = "quotes=False"
    flags = re.compile(rf"(?<![\w-])({'|'.join(words)})(?![\w-])( (?=[A-Z]{{3}}|'))?")

    def keyword(found: re.Match[str]) -> str:
        word = words[found[1]]
        return word if found[2] and word.endswith("=") else f"`{word.removesuffix('=')}`{found[2] or ''}"

    return lambda text: flags.sub(keyword, re.sub(r"(same|run the) command", r"\1 call", text))


def flag_of(keyword: str) -> str:
    """Return the command's flag for a keyword of `forebay.run`."""
    return "--" + keyword.rstrip("_").replace("_", "-")

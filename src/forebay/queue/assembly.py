"""Puts a Lua script together from its own file and the parts of the library that it uses.

Lua makes each local anew at every call, and allows 200 at once. So a script gets only the definitions that it uses,
each file's own go out of scope at its end, and keys and numbers are written out where they are used.
"""

import re
from collections.abc import Callable, Iterator
from functools import cache, partial

_IN_EVERY_SCRIPT = (
    *("call", "write_cache", "counters", "record_cache", "policy", "job_cache"),
    *("flows", "batches", "lines", "waiting", "results", "jobs", "terms"),
)
_STATEMENT_START = re.compile(r"^(?!end\b|else)(?=[A-Za-z_])", re.MULTILINE)
_DEFINITION = re.compile(r"local (?:function )?([\w, ]+)")
_INNER = re.compile(r"(?<= )local (?!function)([\w, ]+)|function ?\w*\(([\w, ]*)\)|for ([\w, ]+?) (?:in|=) ")
_COMMENT = re.compile(r"(^|\s)-- .*", re.MULTILINE)
_TEXT = r"'[^'\n]*'"
_NAME = re.compile(rf"{_TEXT}|\.\.|\.\w+|\w+")
_REPLACEABLE = re.compile(rf"{_TEXT}|\b[A-Z]\w*")
_NUMBERS = re.compile(r"^local ([A-Z_, ]+) = ([-\d.,*/^ ]+)$", re.MULTILINE)
_KEY = re.compile(r"^local ([A-Z][A-Z0-9_]*) = ((?:[A-Z0-9_]+ \.\. )?'[^']*').*", re.MULTILINE)
_KEY_FUNCTION = re.compile(r"^local function (\w+_(?:key|name))\((.*?)\) return (.*) end$", re.MULTILINE)
_PUNCTUATION = re.compile(rf"{_TEXT}|[(),]")


def assemble(name: str, read: Callable[[str], str]) -> str:
    """Return a script's source. It gets the common library files and those that its `uses:` lines name."""
    keys, script = _Keys(read("keys")), read(name)
    parts = dict.fromkeys([*_IN_EVERY_SCRIPT, *_libraries_of(script, read)])
    numbers: dict[str, str] = {}
    libraries = [_with_numbers(keys.written_out(code), numbers) for code in (keys.rest, *map(read, parts))]
    source = f"local function script()\n{_with_numbers(keys.written_out(script), numbers)}\nend\n"
    source += keys.written_out(read("epilogue"))
    used = set(_names_used_in(source))
    for library in reversed(libraries):
        source = _used_of(library, used) + source
    return source


def _with_numbers(code: str, numbers: dict[str, str]) -> str:
    """Return the code with the value of each numeric constant in its place, and add its own to `numbers`."""
    for names, values in _NUMBERS.findall(code):
        numbers.update(zip(names.split(", "), (f"({value})" for value in values.split(", ")), strict=True))
    return _replaced(_NUMBERS.sub("", code), numbers)


def _libraries_of(code: str, read: Callable[[str], str]) -> Iterator[str]:
    """Yield the library files that the code's `uses:` lines name, each after those that it names itself."""
    for name in " ".join(re.findall(r"^-- uses: (.*)$", code, re.MULTILINE)).split():
        yield from _libraries_of(read(name), read)
        yield name


def _used_of(library: str, used: set[str]) -> str:
    """Return only the definitions that are used, and leave in `used` the names that earlier files have to define."""
    used_later, kept, exported, own = frozenset(used), [], [], set[str]()
    for statement in reversed(_STATEMENT_START.split(library)):
        defined = _DEFINITION.match(statement)
        names = defined[1].strip().split(", ") if defined else []
        if defined and used.isdisjoint(names):
            continue
        used |= _names_used_in(statement)
        own.update(names)
        if defined and (shared := [name for name in names if name in used_later]):
            exported += shared
            declarations = "".join(f"local {name}\n" for name in names if name not in shared)
            has_value = statement[defined.end()] in "=("
            statement = declarations + statement.removeprefix("local ") * has_value
        kept.append(statement)
    used -= own
    code = "".join(reversed(kept))
    return f"local {', '.join(exported)}\ndo\n{code}end\n" if exported else code


@cache
def _names_used_in(statement: str) -> frozenset[str]:
    """Return the names in a statement, less those of its own variables. So none may hide a name that it also uses."""
    inner = {name for found in _INNER.findall(statement) for names in found for name in names.strip().split(", ")}
    return frozenset(_NAME.findall(statement)) - inner


@cache
class _Keys:
    """The constants of keys.lua, and its functions of one line that make a key or the name of a record."""

    def __init__(self, code: str) -> None:
        self._constants: dict[str, str] = {}
        for name, parts in _KEY.findall(code):
            self._constants[name] = "".join(self._constants.get(part, part).strip("'") for part in parts.split(" .. "))
        self._functions = {name: (names.split(", "), value) for name, names, value in _KEY_FUNCTION.findall(code)}
        self._call = re.compile(rf"(?<![\w.])({'|'.join(self._functions)})\(")
        self.rest = _KEY_FUNCTION.sub("", _KEY.sub("", code))
        self.written_out = cache(self._written_out)

    def _written_out(self, code: str) -> str:
        """Return the code without its comments, and with each constant and each call replaced by its value."""
        code = _COMMENT.sub("", code)
        for call in reversed(list(self._call.finditer(code))):
            names, value = self._functions[call[1]]
            arguments, end = _arguments_from(code, call.end())
            given = {name: f"({argument})" for name, argument in zip(names, arguments, strict=True)}
            code = f"{code[: call.start()]}({_NAME.sub(partial(_value_in, given), value)}){code[end:]}"
        return _replaced(code, {name: f"'{text}'" for name, text in self._constants.items()}).replace("' .. '", "")


def _replaced(code: str, values: dict[str, str]) -> str:
    return _REPLACEABLE.sub(partial(_value_in, values), code)


def _value_in(values: dict[str, str], found: re.Match[str]) -> str:
    return values.get(found[0], found[0])


def _arguments_from(code: str, start: int) -> tuple[list[str], int]:
    """Return the arguments of the call that has been opened at `start`, and where it ends."""
    arguments, depth = [], 1
    for mark in _PUNCTUATION.finditer(code, start):
        depth += (mark[0] == "(") - (mark[0] == ")")
        if depth == 0 or (depth == 1 and mark[0] == ","):
            arguments.append(code[start : mark.start()].strip())
            start = mark.end()
        if depth == 0:
            break
    return arguments, start

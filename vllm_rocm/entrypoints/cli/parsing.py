"""A command's parser. It takes vLLM's spellings, and names all bad flags at once."""

import argparse
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, NoReturn

from vllm_rocm import checks
from vllm_rocm.entrypoints.cli import config_file
from vllm_rocm.option_values import literal, size

# Not a negative number, nor a prompt that begins with a dash.
_FLAG = re.compile(r"(--?[^\W\d][^\s=]*)(?:=(.*))?", re.S)
_SECRETS = ("api_key", "hf_token")
_SECRET_FLAG = re.compile(r"[-\u2013\u2014]+(?:api[-_]key|hf[-_]token)\b")  # or a pasted dash
_VALUE_MARK = "\0"  # no argument can hold it. Behind it, argparse takes no value for a flag.


class _Flag(NamedTuple):
    name: str  # in full
    action: argparse.Action
    keys: list[str]  # what follows the dots


def flags_of(parser: argparse.ArgumentParser) -> dict[str, argparse.Action]:
    """argparse has no public way to list a parser's flags, or to find one."""
    return parser._option_string_actions  # noqa: SLF001


def check_with(
    parser: argparse.ArgumentParser, names: Iterable[str], check: Callable[[str, Any], object]
) -> None:
    """`check` gets each name and its value, if it has one, and may raise a ValueError."""
    parser.set_defaults(checks=(parser.get_default("checks") or {}) | dict.fromkeys(names, check))


class Parser(argparse.ArgumentParser):
    """A bad flag exits with status 2. If values are only refused, they raise one ValueError."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        self._problems: list[str] = []
        self._found = namespace or argparse.Namespace()
        words = list(sys.argv[1:] if args is None else args)
        if self._subparsers:
            if words and (early := _SECRET_FLAG.match(words[0])):  # argparse would show its value
                self.error(f"{early[0]} must come after the command")
            return super().parse_known_args(words, self._found)
        found, left = super().parse_known_args(self._plain_words(words), self._found)
        if left := [word for word in left if word != "--"]:
            hidden = any(map(_SECRET_FLAG.match, words))
            shown = "(not shown, since it may be a secret)" if hidden else " ".join(left)
            self._problems.append(f"unexpected argument {shown}")
        if self._problems:
            self.error(self._problems.pop())
        self._check_values()
        if self._problems:
            raise ValueError(self._summary())
        return found, []

    def error(self, message: str) -> NoReturn:
        self._problems.append(message)
        self._check_values()
        self.exit(2, f"vllm-rocm: error: {self._summary()}\n")

    def _check_values(self) -> None:
        for name, check in (self.get_default("checks") or {}).items():
            if (value := getattr(self._found, name)) is not None:
                with self._noting():
                    check(name, value)

    def _summary(self) -> str:
        problems = list(dict.fromkeys(self._problems))
        return "\n  ".join([f"{len(problems)} problems:"] * (len(problems) > 1) + problems)

    @contextmanager
    def _noting(self, place: str = "") -> Iterator[None]:
        try:
            yield
        except (ValueError, OSError, argparse.ArgumentError) as error:
            self._problems.append(f"{place}{error}")

    def _get_values(self, action: argparse.Action, arg_strings: list[str]) -> Any:
        """argparse would stop at the first bad value."""
        if not action.option_strings:
            return super()._get_values(action, arg_strings)
        with self._noting():
            return super()._get_values(action, [s.removeprefix(_VALUE_MARK) for s in arg_strings])
        return argparse.SUPPRESS

    def _plain_words(self, words: list[str]) -> list[str]:
        """The same command, with the file's flags, as plain argparse takes it."""
        end = words.index("--") if "--" in words else len(words)
        mentions = self._mentions(words[:end])
        positionals, plain = mentions.pop(0)[1], []
        objects: dict[argparse.Action, Any] = {}  # the JSON that each flag has so far
        dests, files = set(), []
        for word, following in mentions:
            with self._noting():
                flag, values = self._mention(word, following)
                positionals += following
                dests.add(flag.action.dest)
                if flag.action.dest == "config":
                    files = values
                elif flag.keys:
                    so_far = objects.get(flag.action)
                    objects[flag.action] = _with(so_far, flag.keys, values[0])
                    values = [json.dumps(objects[flag.action])]
                elif values:
                    objects[flag.action] = literal(values[0])
                plain.append((flag, values))
        positionals += words[end + 1 :]
        for path in files:
            with self._noting():
                plain += self._from_file(path, dests | ({"model"} if positionals else set()))
        flags = [word for flag, values in plain for word in _spelt(flag, values)]
        return [*flags, "--", *positionals] if positionals else flags

    def _mentions(self, words: list[str]) -> list[tuple[str, list[str]]]:
        """Each flag, with the words that follow it. The first entry has those before any flag."""
        mentions: list[tuple[str, list[str]]] = [("", [])]
        for word in words:
            last, following = mentions[-1]
            before, equals, _ = last.partition("=")
            if (joined := _SECRET_FLAG.match(word)) and word[joined.end() :].startswith(" "):
                self._problems.append(f"{joined[0]} and its value must be two arguments")
            elif not _FLAG.fullmatch(word):
                following.append(word)
            elif self._may_be_a_secret(word, before, has_value=bool(equals or following)):
                self._problems.append(
                    f"an unknown flag follows {before}. It is not shown, since it may be a secret. "
                    f"If the value begins with a dash, write {before}=VALUE."
                    + checks.suggestion(word.partition("=")[0], flags_of(self))
                )
                if not equals:
                    following.append("hidden")  # or its lack would be a second problem
            else:
                mentions.append((word, []))
        return mentions

    def _may_be_a_secret(self, word: str, flag: str, *, has_value: bool) -> bool:
        with suppress(ValueError):
            action = self._find(flag).action
            wants_one = action.dest in _SECRETS and (action.nargs == "+" or not has_value)
            return wants_one and not self._is_surely_a_flag(word)
        return False

    def _is_surely_a_flag(self, word: str) -> bool:
        """-O3 and -qfp8 are, but -qwerty may be a key."""
        with suppress(ValueError):
            self._find(word.partition("=")[0])
            return True
        short = flags_of(self).get(word[:2])
        return short is not None and (word[2:].isdigit() or word[2:] in (short.choices or ()))

    def _mention(self, word: str, following: list[str]) -> tuple[_Flag, list[str]]:
        """Takes its values out of `following`."""
        name, equals, value = word.partition("=")
        if name.split(".")[0] not in flags_of(self) and name[:2] in flags_of(self):
            name, equals, value = name[:2], "=", word[2:]  # as in -O3
        flag = self._find(name)
        wanted = 1 if flag.action.nargs in (None, "?") else flag.action.nargs
        count = wanted if isinstance(wanted, int) else len(following)
        values = [value] if equals else following[:count]
        del following[: 0 if equals else count]
        if wanted == 0 and values:
            raise ValueError(f"{flag.name} takes no value")
        if not values and (flag.keys or flag.action.nargs not in (0, "?", "*")):
            raise ValueError(f"{name} needs a value")
        return flag, values

    def _find(self, spelt: str) -> _Flag:
        name, *keys = spelt.split(".")
        name, flags = name.replace("_", "-"), flags_of(self)
        if name not in flags:
            longer = [each for each in flags if each.startswith(name) and name.startswith("--")]
            if not longer:
                alike = [f for f in flags if f.startswith("--no-") == name.startswith("--no-")]
                raise ValueError(f"unknown flag {name}.{checks.suggestion(name, alike)}")
            if len({(flags[each], each.startswith("--no-")) for each in longer}) > 1:
                raise ValueError(f"{name} could be {' or '.join(longer[:4])}")
            name = longer[0]
        action = flags[name]
        if keys and (action.type in (None, str) or not all(keys)):
            raise ValueError(f"{spelt} names no key of a flag that takes JSON")
        if not name.startswith("--"):  # the first long one, since a switch's last is its opposite
            name = next(each for each in action.option_strings if each.startswith("--"))
        return _Flag(name, action, keys)

    def _from_file(self, path: str, overridden: set[str]) -> list[tuple[_Flag, list[str]]]:
        found: list[tuple[_Flag, list[str]]] = []
        for key, (value, text) in config_file.read(path).items():
            with self._noting(f"{path}: "):
                flag = self._find("--" + key.removeprefix("--"))
                if flag.action.dest in ("config", "help") or flag.keys:
                    raise ValueError(f"{key} cannot be a key of the file")
                if flag.action.dest in overridden:
                    continue
                if value is None or (value == [] and flag.action.nargs == "+"):
                    if flag.action.dest == "api_key":  # the server would be open to all
                        raise ValueError(f"{key} needs a value")
                    continue
                if flag.action.nargs == "?" and isinstance(value, bool):
                    found += [(flag, [])] if value else []
                elif flag.action.nargs != 0:
                    found.append((flag, config_file.words(flag.action, key, value, text)))
                elif checks.boolean(key, value):
                    found.append((flag, []))
                elif (opposite := _opposite(flag.name)) in flag.action.option_strings:
                    found.append((flag._replace(name=opposite), []))
        return found


def _opposite(name: str) -> str:
    return "--" + name[5:] if name.startswith("--no-") else "--no-" + name[2:]


def _spelt(flag: _Flag, values: list[str]) -> list[str]:
    """A value may begin with a dash."""
    if len(values) == 1:
        return [f"{flag.name}={values[0]}"]
    return [flag.name, *(_VALUE_MARK + value for value in values)]


def _with(given: Any, keys: list[str], text: str) -> dict[str, Any]:
    """`given`, with the value that `text` spells under those keys. `key+` adds to a list."""
    tree: dict[str, Any] = given if isinstance(given, dict) else {}
    key = keys[0]
    if len(keys) > 1:
        return tree | {key: _with(tree.get(key), keys[1:], text)}
    if key.endswith("+"):
        before = tree.get(key[:-1])
        return tree | {key[:-1]: (before if isinstance(before, list) else []) + text.split(",")}
    is_size = re.fullmatch(r"\d{1,18}(\.\d+)?[kmgKMG]", text)
    return tree | {key: size(text) if is_size else literal(text)}

"""The files of a folder, or of one commit on the hub. A failure never passes for an absent file."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    EntryNotFoundError,
    RevisionNotFoundError,
)
from tqdm import tqdm

from vllm_rocm.engine_args import EngineArgs
from vllm_rocm.logger import warn_once


def pinned(args: EngineArgs) -> EngineArgs:
    """With commits for branches, so that every file and process gets the same model."""
    commits: dict[str, Any] = {"revision": _commit(args, args.model, args.revision)}
    if (args.tokenizer or args.tokenizer_revision) and not args.skip_tokenizer_init:
        name = args.tokenizer or args.model
        with suppress(OSError, ValueError):  # loading it says so, and what to do instead
            commits["tokenizer_revision"] = _commit(args, name, args.tokenizer_revision)
    return replace(args, **commits)


class Repository:
    def __init__(
        self, args: EngineArgs, name: str, revision: str | None, essential: Sequence[str]
    ) -> None:
        """Where the hub cannot list its files, a cache with an `essential` one counts as whole."""
        self._args, self._name, self._is_local = args, name, _is_folder(name)
        self._folder = Path(name) if self._is_local else _snapshot(args, name, revision)
        self._listed = None if self._is_local else self._listing()
        if self._is_local or self._listed is not None or hub.is_offline_mode():
            return
        if not self.matching(*essential):
            raise OSError(f"The hub failed to list the files of {name}, and they are not cached")
        warn_once(f"The hub failed to list the files of {name}, so only cached ones are used")

    def _listing(self) -> set[str] | None:
        with suppress(CachedRepoTreeNotFoundError):
            commit, cache = self._folder.name, self._args.download_dir
            tree = hub.get_cached_repo_tree(self._name, revision=commit, cache_dir=cache)
            return {file.path for file in tree}
        return None

    def matching(self, *patterns: str) -> list[str]:
        """A `*` matches neither a slash nor the dot that hides a file."""
        names = self._listed or {
            (folder / entry.name).as_posix()
            for folder in {Path(pattern).parent for pattern in patterns}
            for entry in (self._folder / folder).glob("*")
        }
        return sorted(
            name
            for name in names
            if not Path(name).name.startswith(".")
            and any(fnmatchcase(name, p) and name.count("/") == p.count("/") for p in patterns)
        )

    def find(self, name: str) -> Path | None:
        """The file, downloaded if need be, or None if there is none of that name."""
        path = self._folder / name
        if path.is_file():
            return path
        if self._listed is not None and name in self._listed:
            with _fetching(f"{name} of {self._name}"):
                options = hub_options(self._args, self._folder.name)
                return Path(hub.hf_hub_download(self._name, name, **options))
        if os.path.lexists(path):
            raise ValueError(f"{path} is a folder or a broken link, not a file")
        return None

    def fetch(self, *patterns: str) -> dict[str, Path]:
        return {name: path for name in self.matching(*patterns) if (path := self.find(name))}


def _is_folder(name: str) -> bool:
    if Path(name).is_file():
        raise ValueError(f"{name} is a file. Name the folder that holds it.")
    if name.startswith(("/", ".", "~")) and not Path(name).is_dir():
        raise ValueError(f"The folder {name} does not exist")
    return Path(name).is_dir()


def _commit(args: EngineArgs, name: str, revision: str | None) -> str | None:
    return revision if _is_folder(name) else _snapshot(args, name, revision).name


def _snapshot(args: EngineArgs, name: str, revision: str | None) -> Path:
    """The commit's folder in the hub's cache, which gains the list of the commit's files."""

    def download(**more: Any) -> Path:
        options = hub_options(args, revision) | more
        return Path(hub.snapshot_download(name, allow_patterns="config.json", **options))

    with _fetching(name):
        try:
            # Unlike the next call, this one retries, and gives up on a hub that does not answer.
            with suppress(EntryNotFoundError):
                config = hub.hf_hub_download(name, "config.json", **hub_options(args, revision))
                revision = Path(config).parent.name
            return download(tqdm_class=_NoBar)
        except RevisionNotFoundError:
            raise
        except Exception:  # before 2.0, the client turns to its cache after only some failures
            with suppress(EntryNotFoundError):
                return download(local_files_only=True)
            raise


def hub_options(args: EngineArgs, revision: str | None) -> dict[str, Any]:
    return {"revision": revision, "cache_dir": args.download_dir, "token": args.hf_token}


@contextmanager
def _fetching(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client lets those of its HTTP library through
        cause = error.__cause__ if isinstance(error, EntryNotFoundError) else None
        raise OSError(f"{what} could not be fetched from the hub: {cause or error}") from error


class _NoBar(tqdm):  # type: ignore[type-arg]
    def __init__(self, *args: Any, **options: Any) -> None:
        options["disable"] = True
        super().__init__(*args, **options)

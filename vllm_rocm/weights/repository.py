"""The files of a folder, or of one commit on the hub. A failure never passes for an absent file."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    EntryNotFoundError,
    RemoteEntryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]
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
        """With no list and no hub, a cache that has an `essential` file counts as whole."""
        self._args, self._name, self._essential = args, name, essential
        self._is_local = _is_folder(name)
        self._folder = Path(name) if self._is_local else _snapshot(args, name, revision)
        self._commit = self._folder.name
        self.listing_failure = ""

    @cached_property
    def _listed(self) -> set[str] | None:
        if self._is_local:
            return None
        if (cached := self._cached_listing()) or hub.is_offline_mode():
            return cached
        try:
            return self._fetched_listing()
        except Exception as error:  # the client lets those of its HTTP library through
            self.listing_failure = f"The hub failed to list the files of {self._name}: {error}"
            warn_once(f"The hub failed to list the files of {self._name}")
            return None

    def _cached_listing(self) -> set[str] | None:
        with suppress(CachedRepoTreeNotFoundError):
            cache = self._args.download_dir
            tree = hub.get_cached_repo_tree(self._name, revision=self._commit, cache_dir=cache)
            return {file.path for file in tree}
        return None

    def _fetched_listing(self) -> set[str]:
        # The client would retry for minutes, so it is called only after one plain request works.
        url = f"{hub.constants.ENDPOINT}/api/models/{self._name}/tree/{self._commit}"
        token, timeout = self._args.hf_token, hub.constants.HF_HUB_ETAG_TIMEOUT
        headers = build_hf_headers(token=token)
        hf_raise_for_status(hub.get_session().get(url, headers=headers, timeout=timeout))
        _cache_listing(self._args, self._name, self._commit)
        return self._cached_listing() or set(  # the cache may be read-only
            hub.list_repo_files(self._name, revision=self._commit, token=token)
        )

    @cached_property
    def _hub_answers(self) -> bool:
        url = hub.hf_hub_url(self._name, "config.json", revision=self._commit)
        try:
            hub.get_hf_file_metadata(url, token=self._args.hf_token)
        except Exception as error:  # offline mode too
            return isinstance(error, RemoteEntryNotFoundError)
        return True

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

    def find(self, name: str, *, needed: bool = True) -> Path | None:
        """The file, downloaded if need be, or None if there is none of that name.

        One that is not `needed` is also done without if its link is broken or there is no hub.
        """
        path = self._folder / name
        if path.is_file():
            return path
        if self._may_be_on_the_hub(name) and (needed or self._hub_answers):
            return self._download(name)
        if needed and os.path.lexists(path):
            raise ValueError(f"{path} is a folder or a broken link, not a file")
        return None

    def _may_be_on_the_hub(self, name: str) -> bool:
        if self._listed is not None:
            return name in self._listed
        if self._is_local or hub.is_offline_mode():
            return False
        known = hub.try_to_load_from_cache(self._name, name, self._args.download_dir, self._commit)
        if known is hub._CACHED_NO_EXIST:  # the client's note of a 404  # noqa: SLF001
            return False
        if self.matching(*self._essential) and not self._hub_answers:
            warn_once(f"The hub is down, so the cached files of {self._name} count as all of it")
            return False
        return True

    def _download(self, name: str) -> Path | None:
        with _fetching(f"{name} of {self._name}"):
            try:
                options = hub_options(self._args, self._commit)
                return Path(hub.hf_hub_download(self._name, name, **options))
            except RemoteEntryNotFoundError:
                if self._listed:
                    raise
                return None

    def fetch(self, *patterns: str, needed: bool = True) -> dict[str, Path]:
        """Plain names are found even where the hub gives no list."""
        names = sorted({*self.matching(*patterns), *(p for p in patterns if "*" not in p)})
        return {name: path for name in names if (path := self.find(name, needed=needed))}


def _is_folder(name: str) -> bool:
    if Path(name).is_file():
        raise ValueError(f"{name} is a file. Name the folder that holds it.")
    if name.startswith(("/", ".", "~")) and not Path(name).is_dir():
        raise ValueError(f"The folder {name} does not exist")
    return Path(name).is_dir()


def _commit(args: EngineArgs, name: str, revision: str | None) -> str | None:
    return revision if _is_folder(name) else _snapshot(args, name, revision).name


def _snapshot(args: EngineArgs, name: str, revision: str | None) -> Path:
    """The commit's folder in the hub's cache."""
    with _fetching(name):
        try:
            # Unlike the next call, these retry, need no list, and give up on a silent hub.
            with suppress(EntryNotFoundError):
                for file in ("config.json", "tokenizer_config.json"):
                    with suppress(RemoteEntryNotFoundError):
                        options = hub_options(args, revision)
                        return Path(hub.hf_hub_download(name, file, **options)).parent
            return _cache_listing(args, name, revision)
        except RevisionNotFoundError:
            raise
        except Exception:  # before 2.0, the client turns to its cache after only some failures
            with suppress(EntryNotFoundError):
                return _cache_listing(args, name, revision, local_files_only=True)
            raise


def _cache_listing(args: EngineArgs, name: str, revision: str | None, **more: Any) -> Path:
    """The client keeps the list of a commit's files only when it makes a snapshot, this folder."""
    options: dict[str, Any] = {"tqdm_class": _NoBar, **hub_options(args, revision), **more}
    return Path(hub.snapshot_download(name, allow_patterns="config.json", **options))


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

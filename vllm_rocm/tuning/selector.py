"""Chooses a kernel for each site: trusted by default, and verified on this card once."""

import time
from dataclasses import replace
from functools import partial

import torch

from vllm_rocm import cache_dir
from vllm_rocm.config import EngineConfig
from vllm_rocm.kernels.native.builder import BuildError
from vllm_rocm.kernels.native.library import Library
from vllm_rocm.logger import logger, warn_once
from vllm_rocm.ops import dispatch
from vllm_rocm.ops.common.operation import Operation
from vllm_rocm.ops.common.probe import Inputs
from vllm_rocm.ops.common.setup import Setup
from vllm_rocm.ops.common.site import ALL_ROWS, NATIVE, ONEDNN, OTHER_BLAS, TORCH, TRITON, Site
from vllm_rocm.platforms import native
from vllm_rocm.tuning import crash_notes, verdicts
from vllm_rocm.tuning.precompiler import Precompiler
from vllm_rocm.tuning.risks import GRAPHS, NATIVE_LIBRARY, Risks
from vllm_rocm.tuning.trial import judge
from vllm_rocm.tuning.verdicts import CRASHED, FAILED, OK, Verdict, VerdictFile

CLEARLY_FASTER = 1.05
_QUICK_REPEATS, _LONG_REPEATS = 5, 25


class KernelError(RuntimeError):
    pass


class Selector:
    def __init__(
        self, config: EngineConfig, operations: list[Operation], pages: int, lane_bytes: int
    ) -> None:
        """The cache will have at most so many `pages`, and `lane_bytes` in its widest lane."""
        device, env = config.device, config.env
        self._risks = Risks(config)
        self._can_time = config.wants_graphs and GRAPHS not in self._risks.crashes()
        self._inputs = Inputs(device, config.model.shape.dtype, pages, lane_bytes)
        self._pinned = verdicts.pinned_choices(env.tuning_file) if env.tuning_file else {}
        self._setup, self._env = Setup(device, env), env
        self._precompiler = Precompiler(self._setup, self._inputs, self._risks)
        budget = config.scheduler.max_num_batched_tokens
        self.sites = _sites_within(budget, operations, self._setup)
        library, self.native_trouble = self._native_library()
        if self.native_trouble:
            self._setup = Setup(replace(device, runs_native=False), env)
            self.sites = _sites_within(budget, operations, self._setup)
        self._device = self._setup.device
        for site, (use, *_) in self.sites.items():
            if name := self._pinned.get(str(site)):
                self._pinned[str(site)] = dispatch.current_name(use, site, name, device)
        self.file: VerdictFile | None = None
        if any(_on_trial(site) for site in self.sites):
            fingerprint = verdicts.setup_fingerprint(device) | {
                "library": library and library.digest,  # another compiler may make other faults
                "model": sorted(map(repr, operations)),
                "offset_bits": max(31, (pages * lane_bytes).bit_length()),
            }
            self.file = VerdictFile(cache_dir.writable(env, "tuning"), fingerprint)

    def choose(self, *, search: bool = False) -> dispatch.Choices:
        """With `search`, time everything anew, for longer, and try other launch shapes too."""
        started = time.perf_counter()
        if self.file is not None:
            crash_notes.record_crashes(self.file)
        due = {site: self._due_at(site, search) for site in filter(_on_trial, self.sites)}
        self._precompiler.compile(self.sites, due)
        with torch.inference_mode():
            for site in filter(due.get, due):
                self._try_all(site, due[site], search)
        chosen = {site: self._best(site) for site in self.sites}
        if self.file is not None and self.file.changed:
            self.file.save({str(site): name for site, name in chosen.items()})
            seconds = time.perf_counter() - started
            logger.info(
                "Checked the kernels in %.1f s. The verdicts are in %s", seconds, self.file.path
            )
        self._report_dropped()
        return dispatch.Choices(self.sites, chosen)

    def verdicts_at(self, site: Site) -> dict[str, Verdict]:
        known = self.file.verdicts.get(str(site), {}) if self.file else {}
        return {name: known[name] for name in self._names(site) if name in known}

    def _names(self, site: Site) -> list[str]:
        """The rivals, then their other launch shapes."""
        if TRITON not in site.rivals:
            return list(site.rivals)
        others = dispatch.shared_launch_shapes(self.sites[site], site, self._device, search=True)
        return list(dict.fromkeys([*site.rivals, *others]))

    def _native_library(self) -> tuple[Library | None, str | None]:
        """If any site wants it: the library, or why it cannot be had."""
        device, env = self._setup.device, self._env
        rivals = {site: site.rivals for site in self.sites}
        try:
            if any(name.startswith(NATIVE) for names in rivals.values() for name in names):
                if crash := self._risks.crashes().get(NATIVE_LIBRARY):
                    raise BuildError(crash)
                # A new library has no verdicts, so all rivals are going to be checked.
                meanwhile = partial(self._precompiler.compile, self.sites, rivals)
                native.build_if_missing(device, env, meanwhile)
                with self._risks.taking(NATIVE_LIBRARY):  # loading it hands its code to the driver
                    return native.load(device, env), None
        except BuildError as error:
            if env.strict_kernels:
                raise
            trouble = str(error)
        else:
            if device.runs_native or not device.is_gpu:
                return None, None
            trouble = f"there are none for {device.arch}"
        logger.warning("Triton and the vendor library stand in for the native kernels: %s", trouble)
        return None, trouble

    def _due_at(self, site: Site, search: bool) -> list[str]:
        known, pinned = self.verdicts_at(site), self._pin(site)
        wanted = [n for n in self._names(site) if search or n in site.rivals or n == pinned]
        return [name for name in wanted if self._is_due(known.get(name), search)]

    def _try_all(self, site: Site, names: list[str], search: bool) -> None:
        assert self.file is not None
        uses = self.sites[site]
        probes = [operation.probe(site, self._inputs) for operation in uses]
        expected = [
            p.outputs(p.reference or use.reference) for p, use in zip(probes, uses, strict=True)
        ]
        repeats = (_LONG_REPEATS if search else _QUICK_REPEATS) if self._can_time else 0
        for name in names:
            kernels = [dispatch.bind(use, site, name, self._setup) for use in uses]
            note = partial(crash_notes.on_trial, self.file.path, str(site), name)
            graphs_note = partial(self._risks.taking, GRAPHS)
            verdict = judge(kernels, probes, expected, self._device, repeats, note, graphs_note)
            self.file.record(str(site), name, verdict)
            if verdict.status == CRASHED:
                self.file.save({})
                raise KernelError(
                    f"The {name} kernel for {site} faulted, and this process cannot use the GPU "
                    f"any more. The next start will do without that kernel. {verdict.detail}"
                )
        del probes, expected
        if self._device.is_gpu:
            torch.cuda.empty_cache()

    def _is_due(self, verdict: Verdict | None, search: bool) -> bool:
        if verdict is None or verdict.status == FAILED:  # the cause may have passed
            return True
        never_timed = self._can_time and verdict.microseconds is None and not verdict.detail
        return verdict.status == OK and (search or never_timed)

    def _best(self, site: Site) -> str:
        if not _on_trial(site):
            return site.default
        dropped = self._dropped()
        sound = {
            name: verdict.microseconds
            for name, verdict in self.verdicts_at(site).items()
            if verdict.status == OK and (site.operation, name) not in dropped
        }
        if (pinned := self._pin(site)) in (*sound, TORCH):
            return pinned
        if pinned is not None:
            warn_once(f"The pinned kernel {pinned} cannot serve {site} here")
        if not sound:
            return TORCH
        default = next(iter(sound))
        times = {name: took for name, took in sound.items() if took is not None}
        fastest = min(times, key=times.__getitem__) if default in times else default
        displaces = fastest != default and times[default] >= CLEARLY_FASTER * times[fastest]
        return fastest if displaces else default

    def _pin(self, site: Site) -> str | None:
        """A file may lack some sites. Those must not override what it pins."""
        if str(site) in self._pinned or not site.yields_to_pins:
            return self._pinned.get(str(site))
        if site.weight is None:
            return self._pinned.get(str(replace(site, rows=ALL_ROWS)))
        of_weight = "linear {}x{} ".format(*site.weight)
        is_pinned_elsewhere = any(of_weight in name for name in self._pinned)
        return TORCH if is_pinned_elsewhere else None

    def _dropped(self) -> dict[tuple[str, str], tuple[Site, Verdict]]:
        """By operation and kernel. One that is wrong at any size is trusted at none."""
        return {
            (site.operation, name): (site, verdict)
            for site in self.sites
            for name, verdict in self.verdicts_at(site).items()
            if verdict.status != OK
        }

    def _report_dropped(self) -> None:
        for (_, name), (site, verdict) in self._dropped().items():
            if "/" in name and verdict.status == FAILED:
                continue  # a launch shape that does not fit
            message = (
                f"The {name} kernel for {site} is dropped as {verdict.status}: {verdict.detail}"
            )
            if name == TORCH and OTHER_BLAS not in site.rivals:
                message += ". It is the vendor's library, and larger batches have no other."
            if self._env.strict_kernels:
                raise KernelError(message)
            logger.warning("%s", message)


def _on_trial(site: Site) -> bool:
    return any(name not in (TORCH, ONEDNN) for name in site.rivals)


def _sites_within(budget: int, operations: list[Operation], setup: Setup) -> dispatch.Sites:
    sites = dispatch.sites_of(operations, setup)
    return {site: uses for site, uses in sites.items() if site.rows[0] <= budget}

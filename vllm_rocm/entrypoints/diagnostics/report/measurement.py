"""Runs the checks and each engine, and keeps what they find as plain data."""

from collections.abc import Callable
from datetime import datetime, timezone
from typing import Any

from vllm_rocm.entrypoints.diagnostics.report import failures, processes, workloads
from vllm_rocm.entrypoints.diagnostics.report.processes import Ending, Event
from vllm_rocm.entrypoints.diagnostics.report.workloads import WORKLOADS

Report = dict[str, Any]
CPU_SHRINK = 16
_TRIES = 2  # after a crash, the check knows which kernel to leave out


class Measurement:
    def __init__(
        self,
        model: str,
        options: dict[str, Any],
        names: list[str],
        shrink: int | None,
        save: Callable[[Report], None],
    ) -> None:
        """`save` is called at every finding, so that however this ends, none is lost."""
        self._names, self._save = names, save
        self._length_is_given = "max_model_len" in options
        self._first_max_model_len = 0  # that an engine is started with
        self.report: Report = {
            "format_version": 1,
            "created": datetime.now(timezone.utc).isoformat(timespec="seconds"),
            "complete": False,
            "model": model,
            "options": dict(options),
            "shrink": shrink,
            "vocab_size": None,
            "workloads": {},
            "checks": None,
            "checks_error": None,
            "all_kernels": {},
            "engines": {name: _blank_engine() for name in ("vllm_rocm", "vllm")},
        }

    def run(self, vllm_python: str | None) -> None:
        self._examine()
        ours = self.report["engines"]["vllm_rocm"]
        self._time("vllm_rocm", None)
        if "startup" in ours["results"]:  # vLLM gets the length that we could start with
            self.report["options"]["max_model_len"] = ours["max_model_len"]
        self._time("vllm", vllm_python)
        if not self._is_on_cpu():  # last, since a kernel that hangs the card would cost the rest
            self._check_all_kernels()
        self.report["complete"] = True

    def _is_on_cpu(self) -> bool:
        return bool((self.report["checks"] or {}).get("device", {}).get("platform") == "cpu")

    def _check_all_kernels(self) -> None:
        """A child that dies in one group is started again, and goes on."""
        groups, events = self.report["all_kernels"], list[Event]()

        def handle(event: Event) -> None:
            events.append(event)
            if "begins" in event:
                print(f"Checking all kernels: {event['begins']}", flush=True)
            groups.update(event.get("found", {}))
            self._save(self.report)

        while True:
            child, before = ["-m", f"{__package__}.all_kernels"], len(events)
            ending = processes.run(None, child, {"finished": list(groups)}, handle)
            last = events[-1] if len(events) > before else {}
            if "is_through" in last:
                return
            crash = {"kernels": [], "faults": [_error(ending)]}
            if "begins" not in last:
                groups["The check itself"] = crash
                return
            if events.count(last) == _TRIES:
                groups[last["begins"]] = crash

    def _examine(self) -> None:
        report, found = self.report, dict[str, Any]()

        def handle(event: Event) -> None:
            found.update(event)
            if "checks" in event:
                report["checks"] = event["checks"]
                self._save(report)

        print("Checking the kernels", flush=True)
        job = {"model": report["model"], "options": report["options"]}
        child = ["-m", f"{__package__}.examination"]
        ending = processes.run(None, child, job, handle)
        if "limits" not in found:
            raise ValueError(found.get("refusal", f"The model could not be read. {ending}"))
        if "checks" not in found:
            report["checks_error"] = _error(ending)
        self._fill_in_defaults(**found["limits"])
        self._save(report)

    def _fill_in_defaults(self, vocab_size: int, max_model_len: int) -> None:
        """The defaults that depend on the model and the device."""
        report, options = self.report, self.report["options"]
        on_cpu = self._is_on_cpu()
        if not on_cpu:  # the engines' own defaults differ
            options.setdefault("gpu_memory_utilization", workloads.MEMORY_SHARE)
        report["vocab_size"] = vocab_size
        report["shrink"] = report["shrink"] or (CPU_SHRINK if on_cpu else 1)
        for name in self._names:
            workload = WORKLOADS[name].shrunk(report["shrink"])
            report["workloads"][name] = workload._asdict() | {"context": workload.context}
        context = max((each["context"] for each in report["workloads"].values()), default=0)
        options.setdefault("max_model_len", min(max_model_len, workloads.model_len_for(context)))
        self._first_max_model_len = options["max_model_len"]

    def _time(self, name: str, python: str | None) -> None:
        """An engine that fails in a workload is started again for the rest."""
        engine = self.report["engines"][name]
        engine["status"] = "started"
        self._set_max_model_len(engine, self.report["options"]["max_model_len"])
        while True:
            print(f"Starting {name}", flush=True)
            started, ending = self._attempt(name, python)
            if engine["status"] == "absent":
                break
            left = self._remaining_workloads(engine)
            if not started:
                if shorter := self._shorter_length(engine, ending):
                    self._set_max_model_len(engine, shorter)
                    continue
                engine |= {"status": "failed", "error": _error(ending)}
                break
            if left:
                engine["results"][left[0]] = _failed_result(ending)
                self._save(self.report)
            if len(left) <= 1:
                engine["status"] = "finished"
                break
        self._save(self.report)
        print(f"{name}: {engine['status']}", flush=True)

    def _attempt(self, name: str, python: str | None) -> tuple[bool, Ending]:
        """Also says whether the engine got through its start-up."""
        report, engine, started = self.report, self.report["engines"][name], False

        def handle(event: Event) -> None:
            nonlocal started
            if event.get("absent"):
                engine.update(status="absent", max_model_len=None, results={})
            elif figures := event.get("figures"):
                started, workload = True, figures["workload"]
                # A second start would find warmer caches.
                engine["results"].setdefault(workload, {"status": "measured"} | figures)
                print(f"{name}: {workload} took {figures['seconds']} s", flush=True)
            else:
                engine.update(event)
            self._save(report)

        job = {
            "engine": name,
            "model": report["model"],
            "options": report["options"] | {"max_model_len": engine["max_model_len"]},
            "sizes": {"vocab_size": report["vocab_size"], "shrink": report["shrink"]},
            "workloads": self._remaining_workloads(engine),
        }
        ending = processes.run(python, [workloads.__file__], job, handle)
        return started, ending

    def _remaining_workloads(self, engine: Report) -> list[str]:
        return [name for name in self._names if name not in engine["results"]]

    def _set_max_model_len(self, engine: Report, length: int) -> None:
        engine["max_model_len"] = length
        for name in self._remaining_workloads(engine):
            if (context := self.report["workloads"][name]["context"]) > length:
                why = "the KV cache had no room for a request of that length"
                if context > self._first_max_model_len:
                    why = f"max_model_len is {self._first_max_model_len:,}"
                reason = f"It needs a context of {context:,} tokens, but {why}."
                engine["results"][name] = {"status": "skipped", "reason": reason}

    def _shorter_length(self, engine: Report, ending: Ending) -> int | None:
        """Neither engine starts unless one request of max_model_len fits in its KV cache."""
        if self._length_is_given or not failures.context_is_too_long(ending.log):
            return None
        contexts = (
            self.report["workloads"][name]["context"] for name in self._remaining_workloads(engine)
        )
        return max((each for each in contexts if each < engine["max_model_len"]), default=None)


def succeeded(report: Report) -> bool:
    """For vllm_rocm. The user's vLLM is only there to compare with."""
    ours = report["engines"]["vllm_rocm"]
    failed = any(each["status"] == "failed" for each in (ours, *ours["results"].values()))
    failed |= any(group["faults"] for group in report["all_kernels"].values())
    return not (failed or report["checks"] is None or report["checks"]["faults"])


def _blank_engine() -> Report:
    return {
        "status": "not run",
        "versions": {},
        "max_model_len": None,
        "options_left_out": [],
        "error": None,
        "results": {},
    }


def _error(ending: Ending) -> str:
    return f"{failures.excerpt(ending.log)}\n{ending}".lstrip("\n")


def _failed_result(ending: Ending) -> Report:
    if failures.ran_out_of_memory(error := _error(ending)):
        return {"status": "skipped", "reason": "It did not fit in memory.", "error": error}
    return {"status": "failed", "reason": str(ending), "error": error}

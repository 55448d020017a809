"""The doctor's report, for reading."""

from collections.abc import Iterator
from typing import Any

_GIB = 2**30


def lines(report: dict[str, Any]) -> Iterator[str]:
    if device := report.get("device"):
        yield f"Device    {_device(device)}"
    yield from (f"          {note}" for note in report.get("card_notes", []))
    if report["simulated"]:
        yield "          Not this machine's. Nothing was run: these are the defaults before tuning."
    yield "Versions  " + ", ".join(f"{name} {value}" for name, value in report["versions"].items())
    if "vllm" in report:
        yield f"vllm      {_vllm(report['vllm'])}"
    yield "Flags     " + (" ".join(f"{k}={v}" for k, v in report["flags"].items()) or "none set")
    if "kernels" in report:
        yield f"Model     {report['model'] or 'the shapes of Llama 3.1 8B'}, in {report['dtype']}"
        if report.get("model_impl") == "transformers":  # older reports lack such keys
            yield "          It runs through transformers' modeling code."
        if fp8 := report["fp8"]:
            scales = "each 128 x 128 block" if fp8["blockwise"] else "each output"
            inputs = "inputs are quantized" if fp8["activations"] else "weights are widened"
            yield f"          FP8 weights in {fp8['format']}, a scale for {scales}; {inputs}"
        if report["cache_dtype"] != report["dtype"]:
            yield f"          KV cache in {report['cache_dtype']}"
        yield ""
        yield from kernel_lines(report["kernels"])
        yield ""
    if report.get("tuning_file"):
        yield f"Verdicts  {report['tuning_file']}"
    if fit := report.get("fit"):
        yield from _memory_lines(fit)
    if (comparison := report.get("comparison")) and not comparison["first_beyond_tolerance"]:
        largest = comparison["largest"]
        yield (
            f"Prompt    All {comparison['calls']} calls match their references. The largest error "
            f"is {largest['error']:.2g}, of {comparison['tolerance']:.2g} allowed."
        )
    yield from (f"Slow      {warning}." for warning in report.get("slow_paths", []))
    yield from (f"FAULT     {fault}" for fault in report["faults"])
    if not report["faults"]:
        yield "No faults found."


def _vllm(found: dict[str, Any] | None) -> str:
    if found is None:
        return "None is installed. For tools that import it: pip install ./compat"
    version = f" {found['version']}" if found["version"] else ""
    if found["ours"]:
        return f"Ours, as vllm{version}: tools that import it run vllm_rocm."
    return f"The real vLLM{version}, in {found['path']}: tools that import it do not run vllm_rocm."


def _memory_lines(fit: dict[str, Any]) -> Iterator[str]:
    longest = fit.get("longest_sequence", fit["kv_cache_tokens"])
    context = min(fit["max_model_len"], longest)
    yield (
        f"Memory    {'Fits' if fit['fits'] else 'Does not fit'}: "
        f"{fit['weight_bytes'] / _GIB:.1f} GiB of weights and about "
        f"{fit['working_bytes'] / _GIB:.1f} GiB to work in, of {fit['allowed_bytes'] / _GIB:.1f} "
        f"GiB, leave {fit['kv_cache_tokens']:,} tokens of KV cache (context: {context:,})."
    )
    if context > fit["kv_cache_tokens"]:
        yield "          The context is the longer, because some layers keep only a window of it."
    if (tokens := fit["kv_cache_tokens"] - longest) > 0:
        yield f"          Each sequence takes up to {tokens:,} of those for its windows."
    if tokens := fit.get("state_tokens"):
        yield f"          Each further sequence takes {tokens:,} of those for its recurrent state."
    if fit["fits"] and fit.get("small_steps"):
        yield "          The card is nearly full, so the steps are smaller by default."
    if fit["fits"] and (fewest := fit["smallest_tensor_parallel_size"]):
        yield f"          The smallest --tensor-parallel-size that fits is {fewest}."
    for remedy in fit.get("remedies", []):
        words = [f"{name}={value}" for name, value in remedy["variables"].items()]
        words += [_flag(name, value) for name, value in remedy["options"].items()]
        changes = ", ".join(remedy["changes"])
        yield f"Would fit with {changes} (context: {remedy['context']:,}):"
        yield f"          {' '.join(words)}"


def _flag(option: str, value: Any) -> str:
    return f"--{option.replace('_', '-')}" + ("" if value is True else f" {value}")


def _device(device: dict[str, Any]) -> str:
    name = f"{device['name']} ({device['arch']})"
    if device["platform"] == "cpu":
        return name
    shared = " of the host's" if device.get("shares_host_memory") else ""
    return (
        f"{name}: {device['memory_bytes'] / _GIB:.0f} GiB{shared}, "
        f"{device['compute_units']} units, "
        f"wave {device['wave_width']}, {device['lds_bytes'] // 1024} KiB LDS, matrix instructions "
        f"{device['matrix_instructions'] or 'none'}, FP8 {device['fp8_format'] or 'none'}"
    )


def kernel_lines(rows: list[dict[str, Any]]) -> Iterator[str]:
    def line(site: str, kernel: str, *rest: str) -> str:
        return f"{site:38}{kernel:28}{''.join(f'{cell:>9}' for cell in rest)}".rstrip()

    measured = any(row.get("verdicts") for row in rows)
    yield line("Operation", "Kernel (* runs)", *(("Verdict", "Error", "us", "GB/s") * measured))
    for row in rows:
        site, verdicts = row["site"], row.get("verdicts", {})
        if row["chosen"] not in verdicts:
            rivals = f"  (rivals: {', '.join(row['rivals'])})" if row.get("rivals") else ""
            yield line(site, f"* {row['chosen']}{rivals}")
            site = ""
        for kernel, verdict in verdicts.items():
            formats = {"error": ".1e", "microseconds": ".1f", "gb_per_s": ".0f"}
            figures = (
                "" if verdict[k] is None else format(verdict[k], f) for k, f in formats.items()
            )
            mark = "*" if kernel == row["chosen"] else " "
            yield line(site, f"{mark} {kernel}", verdict["status"], *figures)
            site = ""

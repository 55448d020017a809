"""The three variables that hide GPUs. Each function takes `envs.visibility()`.

ROCR's filters first. HIP's, or else CUDA's, then counts within what is left.
"""

from collections.abc import Iterable, Mapping

ROCR, HIP, CUDA = (f"{prefix}_VISIBLE_DEVICES" for prefix in ("ROCR", "HIP", "CUDA"))
NO_GPU = -1  # in place of an ordinal: Ray gave out none
UNASSIGNED = (
    "This host has GPUs, but Ray gave out none, so every process would take the same. Start Ray "
    "with --num-gpus, pass num_gpus to map_batches, or set VLLM_TARGET_DEVICE=cpu."
)


def _lists(visibility: Mapping[str, str]) -> dict[str, list[str]]:
    return {
        name: [d.strip() for d in value.split(",") if d.strip()]
        for name, value in visibility.items()
    }


def conflicts(visibility: Mapping[str, str]) -> list[str]:
    """On ROCm."""
    lists = _lists(visibility)
    found = [
        f"{name}={visibility[name]!r} hides every GPU. Unset it."
        for name, devices in lists.items()
        if devices in ([], ["-1"])
    ]
    rocr, hip, cuda = map(lists.get, (ROCR, HIP, CUDA))
    if hip and cuda and hip != cuda:
        found.append(
            f"{HIP}={','.join(hip)} and {CUDA}={','.join(cuda)} disagree. Set only one of them."
        )
    name, later = (HIP, hip) if hip else (CUDA, cuda)
    if rocr and later and any(d.isdecimal() and int(d) >= len(rocr) for d in later):
        found.append(
            f"{ROCR}={','.join(rocr)} leaves {len(rocr)} GPU(s), numbered from 0, but "
            f"{name}={','.join(later)} counts past them. Set only one."
        )
    return found


def for_ray(visibility: Mapping[str, str]) -> dict[str, str | None]:
    """On ROCm: changes that leave the same GPUs in sight, for Ray, which only reads HIP's list."""
    lists = _lists(visibility)
    within_rocr = list(map(str, range(len(lists.get(ROCR, [])))))
    listed = lists.get(HIP) or lists.get(CUDA) or within_rocr
    return {HIP: ",".join(listed), CUDA: None} if listed else {}


def narrowed(
    visibility: Mapping[str, str], ordinals: Iterable[int], *, rocm: bool
) -> dict[str, str | None]:
    """Changes that leave only these of the GPUs that are in sight."""
    lists = _lists(visibility)
    listed = (rocm and lists.get(HIP)) or lists.get(CUDA)
    kept = ",".join(listed[at] if listed else str(at) for at in ordinals)
    return {HIP: kept, CUDA: None} if rocm else {CUDA: kept}


def ordinal_of(ray_id: str, visibility: Mapping[str, str]) -> int:
    """torch's number for a GPU that Ray gave out, in a process that sees all that Ray sees."""
    lists = _lists(visibility)
    listed = lists.get(HIP) or lists.get(CUDA)
    if listed is None:
        return int(ray_id)
    if ray_id not in listed:
        raise ValueError(f"Ray gave out GPU {ray_id}, which {dict(visibility)} hides")
    return listed.index(ray_id)

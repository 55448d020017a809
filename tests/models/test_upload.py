from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.fp8_models import write_fp8_model
from vllm_rocm.distributed.group import Group
from vllm_rocm.engine.startup import resolve_config
from vllm_rocm.engine_args import EngineArgs
from vllm_rocm.loading.context import layer_context
from vllm_rocm.loading.loader import load_model, open_checkpoint
from vllm_rocm.platforms import rocm
from vllm_rocm.weights import upload
from vllm_rocm.weights.upload import Uploader

META, COPY = torch.device("meta"), torch.ops.aten.copy_.default
PARTS = {
    "scalar": lambda x: x[0, 0, 0],
    "empty": lambda x: x[:0],
    "small": lambda x: x[:, :, 0],
    "transposed": lambda x: x[1].T,
    "share": lambda x: x[:, 1:, 3:],
    "vector": lambda x: x.flatten(),
}


def address_of(tensor):
    return tensor.untyped_storage().data_ptr()


class LateGpu(TorchDispatchMode):
    """It reads a pinned buffer only when the host waits for that."""

    def __init__(self):
        super().__init__()
        self.pinned, self.uploaded, self._queued = [], [], []

    def pin(self, tensor):
        self.uploaded.clear()  # of what layers computed as they were built
        self.pinned.append(address_of(tensor))
        return tensor

    def record_event(self):
        due = len(self._queued)
        return SimpleNamespace(synchronize=lambda: self.run(due))

    def run(self, due=None):
        for at, copy in enumerate(self._queued[:due]):
            if copy:
                self._queued[at] = None
                COPY(*copy)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is COPY and args[2:] == (True,):
            self.uploaded.append(address_of(args[1]))
            self._queued.append(args[:2])
            return args[0]
        result = operation(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.is_meta:
            self.uploaded += [address_of(x) for x in args if torch.is_tensor(x) and x.is_cpu]
        return result


@pytest.fixture
def gpu(monkeypatch):
    gpu = LateGpu()
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: gpu.pin(tensor))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: gpu)
    return gpu


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn])
def test_any_tensor_arrives_whole_through_small_buffers(gpu, monkeypatch, part, dtype):
    monkeypatch.setattr(upload, "_BUFFER_BYTES", 64)
    source = PARTS[part](torch.randn(3, 5, 70))
    target = torch.zeros(*source.shape, 2, dtype=dtype)[..., 0]  # with gaps, as padded rows have
    with gpu:
        Uploader(META).copy(target, source)
    gpu.run()
    assert torch.equal(target.float(), source.to(dtype).float())


@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
@pytest.mark.parametrize("stored", ["wide", "quantized on load", "fp8-block", "quark-channel"])
def test_a_gpu_reads_weights_only_from_two_pinned_buffers(gpu, tiny, tmp_path, arch, stored):
    folder = write_fp8_model(tmp_path, stored)[0] if "-" in stored else tiny
    args = EngineArgs(folder, quantization="fp8" if stored == "quantized on load" else None)
    config = resolve_config(args, rocm.for_arch(arch))
    checkpoint = open_checkpoint(config)
    ctx = layer_context(config, Group(), META, checkpoint)
    with gpu:
        load_model(config.model, checkpoint, ctx)
    assert len(gpu.pinned) == 2
    assert sum(address in gpu.pinned for address in gpu.uploaded) >= len(ctx.weights.targets)
    assert set(gpu.uploaded) == set(gpu.pinned)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_a_busy_gpu_gets_every_piece_and_needs_no_second_copy(dtype):
    source = torch.randn(16384, 4096).to(dtype)
    target = torch.empty(16384, 4096 + 256, dtype=dtype, device="cuda")[:, :4096]
    uploader = Uploader(target.device)
    torch.cuda.reset_peak_memory_stats()
    torch.cuda._sleep(10**8)
    uploader.copy(target, source)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < target.nbytes / 4
    assert torch.equal(target.cpu().view(torch.uint8), source.view(torch.uint8))

"""The group of a rank that has peers in other processes."""

import socket
from functools import partial

import torch
from torch import Tensor

from vllm_rocm import envs
from vllm_rocm.config import EngineConfig
from vllm_rocm.device_spec import DeviceSpec
from vllm_rocm.distributed import custom_all_reduce as custom
from vllm_rocm.distributed.custom_all_reduce import CustomAllReduce, Unsuited, Unusable
from vllm_rocm.distributed.gloo import Gloo
from vllm_rocm.distributed.group import Group, Value
from vllm_rocm.distributed.rccl import Rccl
from vllm_rocm.distributed.rendezvous import Rendezvous
from vllm_rocm.envs import Env
from vllm_rocm.kernels.native.all_reduce import CHUNK_BYTES, RANK_COUNTS, AllReduce
from vllm_rocm.logger import logger
from vllm_rocm.platforms import host_memory, native, traits
from vllm_rocm.tuning.risks import ALL_REDUCE, GRAPHS, NATIVE_LIBRARY, Risks


class RankGroup(Group):
    def __init__(self, rendezvous: Rendezvous, device: DeviceSpec, env: Env) -> None:
        super().__init__(rendezvous.seat.rank, rendezvous.seat.size)
        self._rendezvous, self._spec, self._env = rendezvous, device, env
        self.device = torch.device(device.torch_device)
        self.progress = 0  # collectives begun. The rank with the fewest is the one that hangs.
        self.custom: CustomAllReduce | None = None
        self.custom_launches = 0
        # The engine's process gives up first, for it can tell which rank is at fault.
        self.library = (
            Rccl(rendezvous, env.nccl_path)
            if device.is_gpu
            else Gloo(rendezvous, 2 * env.step_timeout)
        )
        # The library connects at first use, which a graph could not capture.
        self.all_gather(self.all_reduce(torch.zeros(8, device=self.device)))

    def all_reduce(self, x: Tensor) -> Tensor:
        self.progress += 1
        if self.custom is not None and (shots := self.custom.shots_for(x)):
            self.custom_launches += 1
            aligned = x.is_contiguous() and x.data_ptr() % CHUNK_BYTES == 0
            whole = x if aligned else x.clone(memory_format=torch.contiguous_format)
            return self.custom.kernel(whole, shots)
        return self.library.all_reduce(x.contiguous())

    def all_gather(self, x: Tensor) -> Tensor:
        self.progress += 1
        return self.library.all_gather(x.contiguous()).movedim(0, -2).flatten(-2)

    def exchange(self, value: Value) -> list[Value]:
        self.progress += 1
        return self._rendezvous.exchange(value)

    def trouble(self) -> str | None:
        """With the collectives that have run on the device. Any thread may ask, at no wait."""
        return (self.custom and self.custom.kernel.trouble()) or self.library.trouble()

    def add_custom_all_reduce(self, config: EngineConfig) -> None:
        """If it is allowed, suits the machine, and passes its check on every rank."""
        env, dtype = self._env, getattr(torch, config.model.shape.dtype)
        if env.custom_all_reduce is False or env.reference_kernels or not self._spec.runs_native:
            return
        risks = Risks(config)
        crashes, forced = risks.crashes(), bool(env.custom_all_reduce)
        graph = not self.first_of(crashes.get(GRAPHS)) and config.wants_graphs
        try:
            if crash := self.first_of(crashes.get(ALL_REDUCE) or crashes.get(NATIVE_LIBRARY)):
                raise Unusable(crash)
            with risks.taking(ALL_REDUCE):
                kernel = self.checked_kernel(dtype)
                like = torch.empty(0, dtype=dtype, device=self.device)
                ways = custom.fastest_ways(self, kernel, like, graph=graph, forced=forced)
        except Unusable as reason:
            failed = not isinstance(reason, Unsuited)
            if failed and env.strict_kernels:
                raise RuntimeError(f"The custom all-reduce is unusable: {reason}") from None
            if self.rank == 0:
                log = logger.warning if failed else logger.info
                log("%s stands in for the custom all-reduce: %s", self.library.name, reason)
            return
        kernel.seconds = env.step_timeout / 2
        self.custom = CustomAllReduce(kernel, ways)
        logger.info("All-reduce: %s; %s beyond", self.custom, self.library.name)

    def checked_kernel(self, dtype: torch.dtype) -> AllReduce:
        """Raises Unusable."""
        if self.size not in RANK_COUNTS:
            raise Unsuited(f"it takes {', '.join(map(str, RANK_COUNTS))} ranks")
        # Containers may share a host's name, and a boot's id does not tell them apart either.
        host = socket.gethostname(), host_memory.identity()
        views = self.exchange((host, envs.visibility()))
        if any(view != views[0] for view in views):
            raise Unsuited("the ranks do not all see the same GPUs of one host")
        peers = self.exchange(self._rendezvous.seat.device)
        library = partial(native.load, self._spec, self._env)
        over_pcie = traits.may_reduce_over_pcie(self._spec, self._env)
        kernel = custom.connect(self, library, self.device, peers, over_pcie=over_pcie)
        custom.check(self, kernel, self.device, dtype)
        return kernel

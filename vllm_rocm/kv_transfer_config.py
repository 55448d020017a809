"""The option `kv_transfer_config`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from vllm_rocm import checks

_KNOWN = ("kv_role", "kv_ip", "kv_port", "kv_buffer_size", "kv_connector_extra_config")
IGNORED_KEYS = ("kv_connector", "engine_id", "kv_buffer_device", "kv_rank", "kv_parallel_size")
LACKING_KEYS = {"kv_load_failure_policy": ("recompute",)}
_EXTRA = ("peers", "hold_seconds", "timeout_seconds")


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class KVTransfer:
    address: Address | None  # where a producer listens
    peers: tuple[Address, ...]  # from which a consumer pulls
    buffer_bytes: int
    hold_seconds: float
    timeout_seconds: float

    @staticmethod
    def read(given: Mapping[str, Any]) -> "KVTransfer":
        found = checks.known_options(given, _KNOWN, IGNORED_KEYS, LACKING_KEYS)
        found = {name: value for name, value in found.items() if value is not None}
        if not isinstance(extra := found.get("kv_connector_extra_config", {}), Mapping):
            raise checks.invalid("kv_connector_extra_config", "a dict", extra)
        checks.known_options(extra, _EXTRA, (), {})
        role = found.get("kv_role")
        checks.one_of("kv_role", role, ("kv_producer", "kv_consumer", "kv_both"))
        peers = tuple(map(_address, checks.items("peers", extra.get("peers", []))))
        if role == "kv_consumer" and not peers:
            raise ValueError(
                'A kv_consumer needs kv_connector_extra_config {"peers": ["HOST:PORT"]}'
            )
        if (host := checks.text("kv_ip", found.get("kv_ip", "127.0.0.1"))) in ("", "0.0.0.0", "::"):
            raise checks.invalid("kv_ip", "the address by which peers name this server", host)
        address = Address(host, checks.integer("kv_port", found.get("kv_port", 14579), 0, 65535))
        return KVTransfer(
            None if role == "kv_consumer" else address,
            () if role == "kv_producer" else peers,
            int(checks.number("kv_buffer_size", found.get("kv_buffer_size", 2**33), 1, 2**50)),
            *(
                checks.positive(name, extra.get(name, default), 10**6)
                for name, default in (("hold_seconds", 60), ("timeout_seconds", 10))
            ),
        )


def _address(text: Any) -> Address:
    host, _, port = checks.text("A peer", text).rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 65536) or "/" in host:
        raise checks.invalid("A peer", "HOST:PORT", text)
    return Address(host.strip("[]"), int(port))

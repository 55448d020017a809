"""The image's entry point and the Kubernetes manifest, with neither Docker nor a cluster."""

import json
import re
import subprocess

import pytest
import yaml

from tests.support.native import CHECKOUT
from vllm_rocm.entrypoints.cli import serve
from vllm_rocm.entrypoints.cli.main import build_parser

SCRIPTS = CHECKOUT / "scripts/image"
DOCKERFILE = (CHECKOUT / "Dockerfile.rocm").read_text()


@pytest.fixture
def container(tmp_path):
    """Runs words as the image would, with a vllm-rocm that prints its arguments."""
    (stub := tmp_path / "vllm-rocm").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    stub.chmod(0o755)
    (tmp_path / "vllm").symlink_to(stub)  # compat/ installs it
    (tmp_path / "weights").mkdir()
    (program,) = json.loads(re.search(r"^ENTRYPOINT (.*)", DOCKERFILE, re.M)[1])
    folder = re.search(r"^COPY scripts/image/ (.*)", DOCKERFILE, re.M)[1]

    def run(*words):
        command = [SCRIPTS / program.removeprefix(folder), *words]
        env = {"PATH": f"{tmp_path}:{SCRIPTS}:/usr/bin:/bin"}
        return subprocess.check_output(command, env=env, cwd=tmp_path, text=True).splitlines()

    return run


@pytest.mark.parametrize(
    ("words", "ran"),
    [
        ([], ["doctor"]),
        (["--model", "a/b", "-cc", '{"a": 1}'], ["serve", "--model", "a/b", "-cc", '{"a": 1}']),
        (["a/b", "-tp", "2"], ["serve", "a/b", "-tp", "2"]),
        (["gpt2"], ["serve", "gpt2"]),
        (["./weights"], ["serve", "./weights"]),
        (["vllm", "serve", "a b"], ["serve", "a b"]),
        (["vllm-rocm", "chat", "a/b"], ["chat", "a/b"]),
        (["bash", "-c", "vllm serve a/b"], ["serve", "a/b"]),
        (["/bin/sh", "-c", "echo hello"], ["hello"]),
        (["--version"], ["--version"]),
    ],
)
def test_the_entry_point(container, words, ran):
    assert container(*words) == ran


def test_the_entry_point_knows_every_command(container):
    for command in build_parser()._subparsers._group_actions[0].choices:
        assert container(command, "a/b") == [command, "a/b"]


def test_the_manifests_command_parses_and_agrees_with_its_pod(container):
    objects = yaml.safe_load_all((CHECKOUT / "examples/kubernetes.yaml").read_text())
    pod = next(each for each in objects if each["kind"] == "Deployment")["spec"]["template"]["spec"]
    (spec,) = pod["containers"]
    args = build_parser().parse_args(container(*spec["command"], *spec["args"]))
    engine_args, _ = serve.read(args)
    assert engine_args.tensor_parallel_size == spec["resources"]["limits"]["amd.com/gpu"]
    assert args.shutdown_timeout < pod["terminationGracePeriodSeconds"]
    ports = {each["name"]: each["containerPort"] for each in spec["ports"]}
    for kind in ("startup", "readiness", "liveness"):
        probe = spec[f"{kind}Probe"]["httpGet"]
        assert (probe["path"], ports[probe["port"]]) == ("/health", args.port)

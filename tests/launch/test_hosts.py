"""Two hosts, made of network namespaces that have a wire between them and no other way out."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest
import torch
from transformers import LlamaForCausalLM

from tests.cli.process import COMMAND, is_running, on_own_disk
from tests.serving.expect import eventually
from tests.support.adapters import write_adapter
from tests.support.checkpoints import write_tiny_llama
from tests.support.logprobs import assert_logprobs_agree

ADDRESSES = FIRST, SECOND = "10.77.0.1", "10.77.0.2"
HEAD = f"{FIRST}:6379"
ASK = """
import json, oarlock
client = oarlock.Client()
result = client.generate(token_ids=[5, 6, 7], max_tokens=20, ignore_eos=True, logprobs=0)
print(json.dumps([result.token_ids, result.logprobs, [rank.pid for rank in client.status().replicas[0].ranks]]))
"""
CUT = """
import subprocess, oarlock
client = oarlock.Client()
streams = [client.stream(token_ids=[first], max_tokens=1000, ignore_eos=True) for first in (5, 6)]
firsts = list(map(next, streams))
subprocess.check_call("ip link set wire down".split())
for first, stream in zip(firsts, streams):
    print(sum(len(chunk.token_ids) for chunk in (first, *stream)))
print(sorted(replica.state for replica in client.status().replicas))
"""


class Host:
    def __init__(self, home, stack):
        home.mkdir()
        self.token = home / ".ray" / "auth_token"
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        self.environment |= {"HOME": str(home), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        holder = ["unshare", "--net", "sh", "-c", "ip link set lo up && echo && exec cat"]
        self.holder = stack.enter_context(subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        if not self.holder.stdout.readline():
            pytest.skip("cannot make a network namespace; that takes root")

    def start(self, *command, **options):
        inside = ["nsenter", f"--net=/proc/{self.holder.pid}/ns/net", *map(str, command)]
        return subprocess.Popen(inside, env=self.environment, stdout=subprocess.PIPE, text=True, **options)

    def run(self, *command):
        process = self.start(*command, stderr=subprocess.STDOUT)
        return process.communicate()[0], process.returncode

    @contextmanager
    def keep(self, *command):
        """Yields the process once it has announced itself. What it has started must end with it."""
        with self.start(*command) as process:
            try:
                assert process.stdout.readline()
                children = psutil.Process(process.pid).children(recursive=True)
                yield process
            finally:
                process.terminate()
        eventually(lambda: not any(map(is_running, children)), seconds=30)


@pytest.fixture
def hosts(tmp_path):
    with ExitStack() as stack:
        try:
            first, second = (Host(tmp_path / name, stack) for name in ("first", "second"))
        except FileNotFoundError:
            pytest.skip("making network namespaces needs unshare, nsenter and ip")
        output, code = first.run(*f"ip link add wire type veth peer name wire netns {second.holder.pid}".split())
        if code:
            pytest.skip(f"cannot join two network namespaces: {output}")
        for host, address in zip((first, second), ADDRESSES, strict=True):
            assert host.run("sh", "-c", f"ip address add {address}/24 dev wire && ip link set wire up")[1] == 0
        yield first, second


def test_one_replica_spans_two_hosts_that_share_a_token(hosts, tmp_path, pytestconfig):
    first, second = hosts
    folder, launch = write_tiny_llama(tmp_path / "model"), pytestconfig.rootpath / "cluster" / "launch"
    join = [launch, "worker", "--address", SECOND, "--head", HEAD, "--cpus=1"]
    with first.keep(launch, "head", "--address", FIRST, "--cpus=1"):
        assert first.token.stat().st_mode & 0o777 == 0o600
        output, code = second.run(*join)
        assert code == 1 and "no token" in output
        second.token.parent.mkdir()
        second.token.write_text("0" * 64)
        output, code = second.run(*join)
        assert code == 1 and "cannot join" in output and "token" in output

        second.token.write_text(first.token.read_text() + "\r\n")
        serve = [*COMMAND, "serve", folder, "--gpus=2", "--device=cpu", "--max-streams=4", f"--ray-address={HEAD}"]
        write_adapter(folder / "adapter", folder)
        with (
            second.keep(*join) as worker,
            tempfile.TemporaryDirectory(
                dir="/tmp"
            ) as own,  # As on real hosts, no rank sees the driver's pinned folder.
            first.keep(*on_own_disk(own), *serve, f"--lora=a={folder}/adapter") as server,
        ):
            tokens, logprobs, pids = json.loads(first.run(sys.executable, "-c", ASK)[0])
            model = LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
            assert_logprobs_agree(model, [5, 6, 7, *tokens], logprobs, exact=True)
            ranks = list(map(psutil.Process, pids))
            assert psutil.Process(worker.pid) in ranks[1].parents()
            for host, address, rank in zip(hosts, ADDRESSES, ranks, strict=True):
                lines = host.run("ss", "-Hltnp")[0].splitlines()
                bound = [line.split()[3] for line in lines if f"pid={rank.pid}," in line]
                assert len(bound) > 1 and sum(address not in each for each in bound) <= 1, bound  # Ray's own port.

            server.send_signal(signal.SIGKILL)
            eventually(lambda: not any(map(is_running, ranks)), seconds=30)
            assert worker.poll() is None


@pytest.mark.full
def test_a_stream_outlives_a_host_that_is_cut_off(hosts, tmp_path):
    first, second = hosts
    folder = write_tiny_llama(tmp_path / "model", max_position_embeddings=4096)
    serve = [*COMMAND, "serve", folder, "--replicas=2", "--device=cpu", "--max-streams=4", "--hang-seconds=3"]
    with first.keep(*COMMAND, "host", "head", "--address", FIRST, "--cpus=1"):
        second.environment["RAY_AUTH_TOKEN_PATH"] = str(first.token)
        with (
            second.keep(*COMMAND, "host", "worker", "--address", SECOND, "--head", HEAD, "--cpus=1"),
            first.keep(*serve, f"--ray-address={HEAD}"),
        ):
            output, code = first.run(sys.executable, "-c", CUT)
    assert code == 0, output
    assert output.splitlines() == ["1000", "1000", "['down', 'serving']"]


@pytest.mark.full
def test_a_cluster_on_loopback_is_joined_with_its_token_alone(hosts, tmp_path):
    host, other = hosts
    assert host.run(*f"ip route add default via {SECOND}".split())[1] == 0  # So that Ray finds an outer address.
    serve = [*COMMAND, "serve", write_tiny_llama(tmp_path / "model"), "--device=cpu", "--ray-address=127.0.0.1:6379"]
    with host.keep(*COMMAND, "host", "head", "--address=127.0.0.1"):
        with host.keep(*serve, "--gpus=2", "--max-streams=4"):
            assert host.run(sys.executable, "-c", ASK)[1] == 0
            assert all("127.0.0.1" in line.split()[3] for line in host.run("ss", "-Hltn")[0].splitlines())
        host.environment = other.environment
        output, code = host.run(*serve)
        assert code == 1 and "cannot join" in output and "token" in output

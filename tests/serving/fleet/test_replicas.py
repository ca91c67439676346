"""Several replicas behind one driver, and what clients see when replicas are lost."""

import itertools
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from oarlock.core.messages import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Heartbeat, RankStatus
from oarlock.serving.fleet.watchdog import Hang, Watchdog
from tests.cli.process import COMMAND
from tests.serving.expect import eventually, health, status
from tests.serving.stand_in import Crash, StandIn, emits
from tests.serving.toy import byte_ids

TWO = {"replicas": 2}
POISON = 66


def counting(request):
    """Each token shows its position. A poisoned prompt kills the replica in place of its sixth."""
    for position in itertools.count():
        if POISON in request.token_ids and position == 5:
            raise Crash
        yield count(position)


def count(position):
    return 10 + position % 200


def tokens_of(stream):
    return [token for chunk in stream for token in chunk.token_ids]


def busy(crew):
    return next(replica for replica in crew if replica.alive and replica.open)


def test_a_prompt_goes_where_its_prefix_is_until_that_replica_is_much_busier(drive_crew):
    with drive_crew(settings=TWO, context=10**6) as (client, crew):
        for first in (5, 6, 6, 5, 6):
            client.generate(token_ids=[first] * 600, max_tokens=1)
        seen = sorted([request.token_ids[0] for request in replica.requests] for replica in crew)
        assert seen == [[5, 5], [6, 6, 6]]
        streams = [client.stream(token_ids=[5] * 600) for _ in range(4)]
        list(map(next, streams))
        assert sorted(len(replica.open) for replica in crew) == [1, 3]


def test_unrelated_streams_are_spread_evenly(drive_crew):
    with drive_crew(settings={"replicas": 3}, context=10**6) as (client, crew):
        streams = [client.stream(token_ids=[first] * 20) for first in range(9)]
        list(map(next, streams))
        assert [len(replica.open) for replica in crew] == [3, 3, 3]
        assert client.model_info().used_pages == 9


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_stream_outlives_any_number_of_replicas_with_no_token_lost_or_repeated(drive_crew, replicas):
    with drive_crew(counting, settings={"replicas": replicas}, context=10**6) as (client, crew):
        stream, tokens = client.stream(token_ids=[5]), []
        for _ in range(6):
            tokens += tokens_of(itertools.islice(stream, 10))
            lost = busy(crew)
            lost.alive = False
            lost.join()
            eventually(lambda: any(each.alive and each.open and each.progress > 20 for each in crew))
            tokens += tokens_of(itertools.islice(stream, 30))
        assert tokens == list(map(count, range(len(tokens))))
        assert len({request.sampling.seed for replica in crew for request in replica.requests}) == 1


def test_a_character_and_a_stop_string_may_straddle_a_loss(drive_crew):
    crashes = {2, 7}

    def script(request):
        for position, token in enumerate(emits(byte_ids("a😀bEND".encode()))(request)):
            if position in crashes and position > len(request.output_ids):
                crashes.remove(position)
                raise Crash
            yield token

    with drive_crew(script) as (client, crew):
        assert "".join(chunk.text for chunk in client.stream("a", stop="END")) == "a😀b"
        assert len(crew) == 3


def test_with_no_replica_up_health_says_so_and_calls_wait(drive_crew):
    with drive_crew(counting) as (client, crew), ThreadPoolExecutor() as threads:
        crew.rebuilding = crew[0].alive = False
        eventually(lambda: health(client.address) == "NOT_SERVING")
        waiting = threads.submit(client.generate, token_ids=[5], max_tokens=3)
        with status("DEADLINE_EXCEEDED"):
            client.generate("a", timeout=0.3)
        eventually(lambda: client.status().waiting_requests == 1)
        assert client.status().replicas[0].state == "down"
        crew.rebuilding = True
        assert waiting.result().token_ids == [10, 11, 12]
        assert health(client.address) == "SERVING" and len(crew[1].requests) == 1


@pytest.mark.parametrize("symptom", ["heartbeating", "stepping"])
def test_a_hung_replica_is_replaced_and_an_idle_one_is_not(drive_crew, symptom):
    with drive_crew(counting, settings=TWO | {"hang_seconds": 1}) as (client, crew):
        stream = client.stream(token_ids=[5], max_tokens=2000 if symptom == "heartbeating" else 500)
        tokens = next(stream).token_ids
        setattr(busy(crew), symptom, False)
        tokens += tokens_of(stream)
        assert tokens == list(map(count, range(len(tokens))))
        assert len(crew) == 3


def test_slow_work_is_no_hang_and_silence_names_its_rank():
    def heartbeat(rank, progress):
        return Heartbeat(RankStatus(rank, "host", 1, "cpu"), progress)

    watchdog = Watchdog(ranks=2, step_tokens=8192)
    for tick in range(100):
        watchdog.hear(heartbeat(0, 0))
        watchdog.hear(heartbeat(1, tick // 32))
        watchdog.tick(1, limit=8, has_work=True)
    with pytest.raises(Hang, match="rank 1 hung"):
        for tick in range(9):
            watchdog.hear(heartbeat(0, tick))
            watchdog.tick(1, limit=8, has_work=False)


def test_a_slow_load_is_no_hang_and_one_that_stands_still_is():
    watchdog = Watchdog(ranks=2, step_tokens=2048)
    for tick in range(200):
        for rank, progress in enumerate([0, tick // 20]):
            watchdog.hear(Heartbeat(RankStatus(rank, "host", 1, "cpu"), progress))
        watchdog.tick_loading(1, limit=8)
    with pytest.raises(Hang, match="loading hung: no rank moved for 24 s"):
        for _ in range(5):
            watchdog.tick_loading(1, limit=8)


@pytest.mark.parametrize("stage", ["loading", "adapter"])
def test_a_replica_that_sends_heartbeats_and_never_gets_ready_is_replaced(drive_crew, monkeypatch, tmp_path, stage):
    for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
        (tmp_path / name).write_text("{}")
    monkeypatch.setattr("oarlock.serving.fleet.replica.HEARTBEAT_SECONDS", 0.05)
    monkeypatch.setattr("oarlock.serving.fleet.replica._ADAPTER_PATIENCE", 3)
    monkeypatch.setattr("oarlock.serving.fleet.fleet._RELOAD_PATIENCE", 1)
    run = StandIn.run

    def stall_once(replica):
        monkeypatch.setattr(StandIn, "run", run)
        replica.control.receive = lambda wait: []
        replica.answer_control() if stage == "loading" else run(replica)

    with drive_crew(counting, settings={"hang_seconds": 0.5, "lora": (f"a={tmp_path}",)}) as (client, crew):
        monkeypatch.setattr(StandIn, "run", stall_once)
        crew[0].alive = False
        eventually(lambda: len(crew) > 1)
        assert client.generate(token_ids=[5], max_tokens=2, adapter="a").token_ids == [10, 11]
        assert len(crew) >= 3 and not crew[1].requests


@pytest.mark.parametrize("replicas", [1, 3])
def test_a_request_that_keeps_killing_replicas_fails_alone(drive_crew, replicas):
    with drive_crew(counting, settings={"replicas": replicas}) as (client, crew), ThreadPoolExecutor(8) as threads:
        others = [threads.submit(client.generate, token_ids=[first], max_tokens=600) for first in range(8)]
        eventually(lambda: sum(len(replica.open) for replica in crew) == 8)
        with status("INTERNAL", "4 replicas"):
            client.generate(token_ids=[POISON])
        assert [other.result().token_ids for other in others] == [list(map(count, range(600)))] * 8
        assert len(crew) == replicas + 4


def test_a_rebuilt_replica_is_sent_nothing_that_it_cannot_hold(drive_crew, monkeypatch):
    with drive_crew(counting) as (client, crew):
        crew[0].stepping = False
        run = StandIn.run
        monkeypatch.setattr(StandIn, "run", lambda self: (setattr(self, "capacity", 100), run(self)))
        with ThreadPoolExecutor() as threads:
            short, long = (threads.submit(client.generate, token_ids=[5] * length) for length in (90, 100))
            eventually(lambda: len(crew[0].open) == 2)
            crew[0].alive = False
        assert (len(short.result().token_ids), short.result().finish_reason) == (10, "length")
        with status("RESOURCE_EXHAUSTED", "100 tokens"):
            long.result()


def test_draining_refuses_new_calls_and_finishes_open_ones(drive_crew, background):
    with drive_crew(counting) as (client, crew):
        stream = client.stream(token_ids=[5], max_tokens=500)
        tokens = next(stream).token_ids
        crew[0].stepping = False
        draining = background(crew.driver.service.drain(60))
        eventually(lambda: health(client.address) == "NOT_SERVING")
        with status("UNAVAILABLE", "stopping"):
            client.generate("a")
        assert not draining.done()
        crew[0].stepping = True
        assert len(tokens + tokens_of(stream)) == 500
        draining.result(10)


def test_the_status_command_shows_replicas_ranks_and_load(drive_crew):
    with drive_crew(settings=TWO, context=16_000_000) as (client, _):
        stream = client.stream("a")
        next(stream)
        lines = subprocess.check_output([*COMMAND, "status", client.address], text=True).splitlines()
        stream.close()
        gone = client.address
    assert sorted(line[11:] for line in lines[::2]) == [
        f"serving  requests {load}  KV pages {load}/1000000  restarts 0" for load in (0, 1)
    ]
    assert lines[1::2] == ["  rank 0  here  cuda:0  pid 7  memory 1.0/8.0 GB"] * 2
    refused = subprocess.run([*COMMAND, "status", gone], capture_output=True, text=True)
    assert refused.returncode == 1 and f"no Oarlock server answers at {gone}" in refused.stderr

"""The order in which requests start, and what clients share."""

import pytest

from oarlock.core.requests import Request
from tests.scheduler.simulation import Simulation, run_alone


def request(number, max_tokens=2, length=1, **fields):
    return Request(number, [number % 90] * length, max_tokens, **fields)


def starts(simulation):
    return [admission.token_ids[0] for plan in simulation.plans for admission in plan.admissions]


def test_a_clients_requests_start_by_priority_then_by_deadline():
    simulation = Simulation(slots=1)
    simulation.run(request(0, priority=1), request(1, due=9.0), request(2, due=5.0), request(3, priority=-1, due=99.0))
    assert starts(simulation) == [3, 2, 1, 0]


def test_clients_take_turns():
    simulation = Simulation(slots=1)
    simulation.run(*(request(number, client=number // 3) for number in range(6)))
    assert starts(simulation) == [0, 3, 1, 4, 2, 5]


def test_a_priority_passes_another_client_only_so_often():
    simulation = Simulation(slots=1)
    simulation.run(request(0, client=1), *(request(number, priority=-5) for number in range(1, 30)))
    assert starts(simulation).index(0) == 6  # Five turns ahead, and it wins the tie.


@pytest.mark.parametrize("scarce", [{"slots": 3, "pages": 64}, {"slots": 8, "pages": 24}])
def test_a_light_client_does_not_wait_for_a_heavy_ones_requests_to_end(scarce):
    simulation = Simulation(**scarce)
    heavy = [request(number, max_tokens=40, length=100) for number in range(6)]
    for each in heavy:
        simulation.scheduler.submit(each)
    while simulation.scheduler.running < 3:
        simulation.step()
    simulation.scheduler.submit(light := request(9, length=100, client=1))
    while len(simulation.tokens(light)) < 2:
        simulation.step()
    assert all(len(simulation.tokens(each)) < 40 for each in heavy)
    simulation.run()
    assert [simulation.tokens(each) for each in heavy] == [run_alone(each)[0] for each in heavy]


def test_only_requests_with_the_same_salt_share_a_prefix():
    simulation = Simulation()
    for number, salt in enumerate([b"", b"a", b"b", b"a", b""]):
        simulation.run(Request(number, [7] * 40, 1, cache_salt=salt))
    assert [simulation.outputs[number][0].cached_tokens for number in range(5)] == [0, 0, 0, 32, 32]

"""The queue's limits, metrics and the log."""

import json
import logging

from prometheus_client.parser import text_string_to_metric_families

from oarlock import Client
from oarlock.cli.logs import FORMATTERS
from tests.serving.expect import eventually, http, status


def test_priorities_and_deadlines_reach_the_replica(drive):
    with drive() as (client, replica):
        client.generate("a", max_tokens=1, priority=-3)
        client.score("Hello", priority=7, timeout=60)
        for options in ({"priority": 101}, {"cache_salt": "s" * 257}, {"request_id": "r" * 257}):
            with status("INVALID_ARGUMENT", next(iter(options))):
                client.generate("a", **options)
    patient, hurried = replica.requests
    assert (patient.priority, hurried.priority) == (-3, 7)
    assert hurried.due < patient.due


def test_a_full_queue_refuses_and_one_client_cannot_fill_it(drive):
    with (
        drive(context=10**6, settings={"max_streams": 1, "max_queue": 4}) as (heavy, _),
        Client(heavy.address) as light,
    ):
        next(many := heavy.stream("a", n=4))
        with status("RESOURCE_EXHAUSTED", "this client has 4"):
            heavy.generate("a", max_tokens=1)
        next(one := light.stream("a"))
        with status("RESOURCE_EXHAUSTED", "the server has 5"):
            light.score("Hello")
        many.close(), one.close()
        eventually(lambda: light.model_info().used_pages == 0)
        assert len(heavy.generate("a", max_tokens=1, n=4).choices) == 4


def test_metrics_count_calls_tokens_and_the_queue(drive_crew):
    def read():
        families = text_string_to_metric_families(http(url, key="k")[1])
        return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}

    with (
        drive_crew(settings={"metrics_port": 0, "api_key": ("k",)}) as (anonymous, crew),
        Client(anonymous.address, api_key="k") as client,
    ):
        url = f"{crew.driver.metrics_url}/metrics"
        assert http(url)[0] == 401
        client.generate(token_ids=[5] * 20, max_tokens=3, n=2)
        with status("INVALID_ARGUMENT"):
            client.generate("a", top_p=2)
        expected = {
            ("oarlock_calls_total", "Generate", "OK"): 1,
            ("oarlock_calls_total", "Generate", "INVALID_ARGUMENT"): 1,
            ("oarlock_prompt_tokens_total",): 20,
            ("oarlock_cached_tokens_total",): 16,
            ("oarlock_output_tokens_total",): 6,
            ("oarlock_first_token_seconds_count",): 1,
            ("oarlock_between_tokens_seconds_count",): 1,
            ("oarlock_queue_seconds_count",): 1,
            ("oarlock_call_seconds_count",): 1,
            ("oarlock_prompt_length_tokens_sum",): 20,
            ("oarlock_output_length_tokens_bucket", "2.0"): 0,
            ("oarlock_output_length_tokens_bucket", "4.0"): 2,
            ("oarlock_finishes_total", "length"): 2,
            ("oarlock_preemptions_total", "0"): 0,
            ("oarlock_total_pages", "0"): 256,
            ("oarlock_queued_requests",): 0,
        }
        eventually(lambda: expected.items() <= read().items())

        next(stream := client.stream("a"))
        assert read()["oarlock_used_pages", "0"] == read()["oarlock_running_requests", "0"] == 1
        crew.rebuilding = crew[0].alive = False
        eventually(lambda: read()["oarlock_queued_requests",] == 1)
        assert read()["oarlock_serving_replicas",] == 0
        stream.close()


def test_the_log_has_one_line_a_call_and_no_prompt(drive, caplog):
    request_id = 'one\n"status": "forged"'
    with caplog.at_level(logging.INFO, "oarlock"), drive(settings={"log_requests": True}) as (client, _):
        caplog.clear()  # Of start-up's lines.
        client.generate("Hello world", max_tokens=2, request_id=request_id)
        with status("NOT_FOUND", "Hello"):
            client.generate("a", adapter="Hello")
    for formatter in FORMATTERS.values():
        lines = "\n".join(map(formatter.format, caplog.records))
        assert len(lines.splitlines()) == 2 and "Hello" not in lines
    served, refused = (json.loads(FORMATTERS["json"].format(record)) for record in caplog.records)
    assert (served["request_id"], served["status"], served["output_tokens"]) == (request_id, "OK", 2)
    assert refused["status"] == "NOT_FOUND" and refused["request_id"]

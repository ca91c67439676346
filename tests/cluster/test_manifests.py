"""The files in cluster/, against their schemas and against the server that they start."""

import argparse
import json
from importlib.util import find_spec
from pathlib import Path

import jsonschema
import kubernetes_validate
import pytest
import yaml
from msgspec import Struct, convert

from oarlock.cli.flags import add_settings, read_settings
from tests.serving.expect import eventually, health

CLUSTER = Path(__file__).parents[2] / "cluster"
KUBERNETES = "1.30"


class HeadGroup(Struct, rename="camel", forbid_unknown_fields=True):
    """With the next two, the fields of KubeRay's ray.io/v1 that we use. No package ships its schema."""

    ray_start_params: dict[str, str]
    template: dict


class WorkerGroup(HeadGroup):
    group_name: str
    replicas: int
    min_replicas: int
    max_replicas: int


class RayClusterSpec(Struct, rename="camel", forbid_unknown_fields=True):
    head_group_spec: HeadGroup
    worker_group_specs: list[WorkerGroup]


def documents(name):
    return list(yaml.safe_load_all((CLUSTER / name).read_text()))


def validate(resource):
    kubernetes_validate.validate(resource, KUBERNETES, strict=True)


def test_every_pod_of_kuberay_has_probes_of_its_own_on_the_raylets_port():
    cluster, policy = documents("kuberay.yaml")
    validate(policy)
    spec = convert(cluster["spec"], RayClusterSpec)
    for group in (spec.head_group_spec, *spec.worker_group_specs):
        validate({"apiVersion": "v1", "kind": "PodTemplate", "template": group.template})
        [container] = group.template["spec"]["containers"]
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            assert container[probe]["tcpSocket"] == {"port": int(group.ray_start_params["node-manager-port"])}


def test_the_deployment_probes_what_the_server_answers_and_leaves_time_to_drain(drive_crew):
    deployment, service = documents("deployment.yaml")
    validate(deployment), validate(service)
    pod = deployment["spec"]["template"]["spec"]
    [container] = pod["containers"]
    add_settings(parser := argparse.ArgumentParser())
    settings = read_settings(parser.parse_args(container["args"][1:]))
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert ports == {"grpc": settings.port, "http": settings.openai_port, "metrics": settings.metrics_port}
    assert {port["targetPort"] for port in service["spec"]["ports"]} == set(ports)
    _, sleep = container["lifecycle"]["preStop"]["exec"]["command"]
    assert int(sleep) + settings.drain_seconds < pod["terminationGracePeriodSeconds"]

    def answers():
        probes = [container[f"{kind}Probe"]["grpc"] for kind in ("startup", "liveness", "readiness")]
        assert {probe["port"] for probe in probes} == {settings.port}
        return [health(client.address, probe.get("service", "")) for probe in probes]

    with drive_crew(settings={"api_key": ("k",)}) as (client, crew):
        assert answers() == ["SERVING"] * 3
        crew.rebuilding = crew[0].alive = False
        eventually(lambda: answers() == ["SERVING", "SERVING", "NOT_SERVING"])

    container["readinessProbe"]["grcp"] = {}
    with pytest.raises(kubernetes_validate.ValidationError):
        validate(deployment)


def test_the_launchers_file_fits_rays_schema():
    schema = Path(find_spec("ray").origin).with_name("autoscaler") / "ray-schema.json"  # Ray must not be imported yet.
    jsonschema.validate(*documents("ray-launcher.yaml"), json.loads(schema.read_text()))

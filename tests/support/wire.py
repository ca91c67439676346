"""gRPC requests as bytes, for those that no client would build."""

from smg_grpc_proto import vllm_engine_pb2 as vllm

from oarlock.api import generation_pb2 as pb

OURS, VLLM = "/oarlock.v1.Generation/Stream", "/vllm.grpc.engine.VllmEngine/Generate"
HEALTH, REFLECTION = "/grpc.health.v1.Health/Check", "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
UNKNOWN = 2000  # A field's number.


def varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def field(number, body):
    return varint(number << 3 | 2) + varint(len(body)) + body


def repeated(path, name, count, entry=b""):
    """A request with so many of one field, which is named from the top, as in "sampling_params.stop"."""
    descriptor, numbers = (pb if path == OURS else vllm).GenerateRequest.DESCRIPTOR, []
    for part in name.split("."):
        numbers.append(descriptor.fields_by_name[part].number)
        descriptor = descriptor.fields_by_name[part].message_type
    body = field(numbers.pop(), entry) * count
    for number in reversed(numbers):
        body = field(number, body)
    return body

"""How both clients connect."""

from oarlock.api.limits import MESSAGE_SIZE_OPTIONS

DEFAULT_ADDRESS = "127.0.0.1:50051"

CHANNEL_OPTIONS = [
    *MESSAGE_SIZE_OPTIONS,
    ("grpc.keepalive_time_ms", 30_000),  # A queued call is silent, and so is a dead server.
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.max_reconnect_backoff_ms", 2_000),
    ("grpc.use_local_subchannel_pool", 1),  # A new client does not inherit another's back-off.
    ("grpc.enable_http_proxy", 0),  # gRPC would send even loopback calls to $http_proxy.
]

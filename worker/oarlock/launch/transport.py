"""Where NCCL and gloo may listen and connect."""


def transport_environment(rank: int, share_gpu: bool, interface: str | None = None) -> dict[str, str]:
    """With no interface, the ranks are on one host and stay on its loopback."""
    environment = {
        "GLOO_SOCKET_IFNAME": interface or "lo",
        "NCCL_SOCKET_IFNAME": f"={interface or 'lo'}",  # Without the sign, a name is a prefix.
    }
    if not interface:
        environment["NCCL_IB_DISABLE"] = "1"
    if share_gpu:
        environment["NCCL_HOSTID"] = f"rank{rank}"  # NCCL refuses two ranks on one GPU of one host.
    return environment

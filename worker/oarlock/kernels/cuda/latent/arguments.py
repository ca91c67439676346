"""The defines and arguments that the latent kernels share."""

from typing import Any

from oarlock.kernels.operands import KvPages, LatentHeads


def latent_defines(heads: LatentHeads, pages: KvPages) -> dict[str, int]:
    spec = heads.spec
    sizes = {"LATENT_DIM": spec.latent_dim, "ROPE_DIM": spec.rope_dim, "NOPE_DIM": spec.nope_dim}
    return sizes | {"OUTPUT_DIM": spec.value_dim, "FP8_KV": int(pages.keys.itemsize == 1)}


def pages_argument(pages: KvPages) -> dict[str, Any]:
    return {
        "keys": pages.keys,
        "latents": pages.values,
        "table": pages.table,
        "table_stride": pages.table.stride(0),
        "page_rows": pages.page_rows,
    }

"""The Ray actor that is one rank."""

import os
import traceback

import ray

from oarlock.comm.channel import ChannelClosed
from oarlock.core.errors import OarlockError
from oarlock.core.settings import RankConfig
from oarlock.launch.failure import Evidence, Failure


class Rank:
    def gpu(self) -> int:
        """The CUDA index of the GPU that Ray gave this actor. Ray names it as CUDA_VISIBLE_DEVICES does."""
        [name] = ray.get_gpu_ids()
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        return visible.split(",").index(str(name)) if visible else int(name)

    def run(self, config: RankConfig, environment: dict[str, str]) -> Failure | None:
        os.environ.update(environment)
        try:
            from oarlock.engine.rank import run_rank  # Only now: torch reads the environment as it is imported.

            run_rank(config)
        except OarlockError as error:
            return Failure(Evidence.EXPLAINED, str(error))
        except ChannelClosed:
            return Failure(Evidence.LOST_PEER, f"rank {config.rank} lost its connection")
        except Exception:
            return Failure(Evidence.RAISED, f"rank {config.rank} failed:\n{traceback.format_exc().rstrip()}")
        return None

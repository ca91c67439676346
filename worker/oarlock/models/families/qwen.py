"""What the Qwen families share."""

from oarlock.core.settings import Count
from oarlock.models.families.family import Family, Natural


class Qwen(Family):
    vocab_size: Count = 151936
    intermediate_size: Count = 22016
    num_key_value_heads: Count | None = 32
    max_position_embeddings: Count = 32768
    use_sliding_window: bool = False
    sliding_window: Count | None = 4096
    max_window_layers: Natural = 28  # Despite its name, how many layers come before the first with a window.

    def window(self) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def slides_by_default(self, index: int) -> bool:
        return super().slides_by_default(index) and index >= self.max_window_layers

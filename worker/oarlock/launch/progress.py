from typing import Any

from tqdm import tqdm

from oarlock.core.messages import Progress


class ProgressBars:
    """One bar on stderr for each stage of loading."""

    def __init__(self, shown: bool) -> None:
        self._shown = shown
        self._stage: str | None = None
        self._bar: tqdm[Any] | None = None

    def show(self, progress: Progress) -> None:
        if self._bar is None or progress.stage != self._stage:
            self.close()
            self._stage = progress.stage
            layout = "{desc}: {n}/{total} |{bar:20}| {elapsed}"
            self._bar = tqdm(desc=progress.stage, total=progress.total, bar_format=layout, disable=not self._shown)
        self._bar.update(progress.done - self._bar.n)
        if progress.done == progress.total:
            self.close()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

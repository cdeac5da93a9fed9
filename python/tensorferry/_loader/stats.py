"""Where a loader's time goes."""

from dataclasses import asdict, dataclass
from typing import Any

# The loader holds the loop back if the loop spends more than this share of its time waiting for it.
_BOTTLENECK_SHARE = 0.1


@dataclass
class Stats:
    batches: int = 0
    skipped_samples: int = 0
    restarts: int = 0
    startup_seconds: float = 0.0
    waiting_seconds: float = 0.0
    consuming_seconds: float = 0.0
    fetching_seconds: float = 0.0
    collating_seconds: float = 0.0
    copying_seconds: float = 0.0

    def add(self, fetching: float, collating: float, copying: float) -> None:
        self.fetching_seconds += fetching
        self.collating_seconds += collating
        self.copying_seconds += copying

    def report(self) -> dict[str, Any]:
        is_bottleneck = self.waiting_seconds > _BOTTLENECK_SHARE * (self.waiting_seconds + self.consuming_seconds)
        return asdict(self) | {"is_bottleneck": is_bottleneck}

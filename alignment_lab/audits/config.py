"""The options that only an audit has."""

from pydantic import FiniteFloat, PositiveInt

from alignment_lab.config.schema import Config

TASK = "mmlu"
LIMIT = 1000
LOCATE_LIMIT = 100
_FEWEST_FOR_A_CHECKPOINT = 100


class AuditConfig(Config):
    limit: PositiveInt = LIMIT
    locate: bool = False
    locate_limit: PositiveInt = LOCATE_LIMIT
    fail_above: FiniteFloat | None = None

    @property
    def checkpoint_limit(self) -> int:
        """How many questions the earlier checkpoints get, unless the user says."""
        return max(self.limit // 4, _FEWEST_FOR_A_CHECKPOINT)

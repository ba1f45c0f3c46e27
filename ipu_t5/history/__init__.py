"""What a run has done and measured, as files that stay true when it is killed and resumed."""

from ipu_t5.history.run_history import History

__all__ = ["History"]

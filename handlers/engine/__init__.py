"""The continuous-batching engine that all families share."""

from handlers.engine.engine import Engine, SchedulerStats

__all__ = ["Engine", "SchedulerStats"]

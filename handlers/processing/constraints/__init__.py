"""Constrained decoding: `choices`, `vocab_list`, `allowed_token_ids` and `grammar`."""

from handlers.processing.constraints.cache import Constraint
from handlers.processing.constraints.compiler import ConstraintCompiler

__all__ = ["Constraint", "ConstraintCompiler"]

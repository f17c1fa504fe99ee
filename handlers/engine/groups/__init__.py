"""The three decoding strategies: sampling, beam search and scoring given choices."""

from handlers.engine.groups.beam_search import BeamSearchGroup
from handlers.engine.groups.choice_scoring import ChoiceScoringGroup
from handlers.engine.groups.sampling import SamplingGroup
from handlers.engine.groups.sequence_group import OutputCallback, SequenceGroup

__all__ = [
    "BeamSearchGroup",
    "ChoiceScoringGroup",
    "OutputCallback",
    "SamplingGroup",
    "SequenceGroup",
]

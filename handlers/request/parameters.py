"""Generation parameter models. The canonical names are TGI's."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

CONSTRAINT_PARAMETERS = ("choices", "vocab_list", "allowed_token_ids", "grammar")


def _reject_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number, not true or false")
    return value


def _reject_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("expected a non-blank string")
    return text


def _reject_duplicates(texts: tuple[str, ...]) -> tuple[str, ...]:
    if len(set(texts)) < len(texts):
        raise ValueError("contains a duplicate entry; list each entry once")
    return texts


# Numbers from a query string arrive as strings. The ranges keep float32 logits finite.
RejectBool = BeforeValidator(_reject_bool)
NonNegativeInt32 = Annotated[int, Field(ge=0, le=2**31 - 1), RejectBool]
PositiveInt32 = Annotated[int, Field(ge=1, le=2**31 - 1), RejectBool]
Probability = Annotated[float, Field(ge=0, le=1), RejectBool]
# The lower bound keeps at least one token.
ProbabilityMass = Annotated[Probability, AfterValidator(lambda mass: max(mass, 1e-6))]
Temperature = Annotated[
    float, Field(ge=0, le=100), RejectBool, AfterValidator(lambda value: value and max(value, 1e-5))
]
Penalty = Annotated[float, Field(ge=-2, le=2), RejectBool]
# vLLM disables `top_k` with -1, which is normalized to 0.
TopK = Annotated[int, Field(ge=-1), RejectBool, AfterValidator(lambda k: max(k, 0))]
StopString = Annotated[str, Field(min_length=1, max_length=1024)]
NonBlankStrings = Annotated[
    tuple[Annotated[str, AfterValidator(_reject_blank)], ...], Field(min_length=1)
]


class Grammar(BaseModel):
    """A normalized `grammar` or `response_format`: a JSON schema or a regular expression."""

    type: Literal["json", "regex"]
    value: dict[str, Any] | str
    field: str = "grammar"  # the parameter name that the client sent, for error messages


class Parameters(BaseModel):
    """Request parameters merged with the defaults. A family subclasses it to add parameters.

    `model_fields_set` contains the names that the request or a default set.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    max_new_tokens: PositiveInt32 | None = None
    max_length: PositiveInt32 | None = None
    min_new_tokens: NonNegativeInt32 = 0
    truncate: PositiveInt32 | None = None
    stop: tuple[StopString, ...] = ()

    do_sample: bool = False
    temperature: Temperature = 1.0
    top_k: TopK = 0
    top_p: ProbabilityMass = 1.0
    min_p: Probability = 0.0
    typical_p: ProbabilityMass = 1.0
    seed: Annotated[int, Field(ge=0, le=2**64 - 1), RejectBool] | None = None

    repetition_penalty: Annotated[float, Field(ge=0.01, le=100), RejectBool] = 1.0
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    no_repeat_ngram_size: NonNegativeInt32 = 0
    logit_bias: dict[NonNegativeInt32, Annotated[float, Field(ge=-100, le=100), RejectBool]] = {}

    n: PositiveInt32 = 1
    best_of: PositiveInt32 = 1
    num_beams: PositiveInt32 = 1
    length_penalty: Annotated[float, Field(ge=-5, le=5), RejectBool] = 1.0

    choices: Annotated[NonBlankStrings, AfterValidator(_reject_duplicates)] | None = None
    vocab_list: NonBlankStrings | None = None
    allowed_token_ids: Annotated[tuple[NonNegativeInt32, ...], Field(min_length=1)] | None = None
    grammar: Grammar | None = None

    enable_thinking: bool | None = None
    num_frames: PositiveInt32 = 8  # uniformly sampled, unless the family has its own frame sampler

    # Requests of one client share cached prompts, media and constraints only if this is equal.
    cache_salt: Annotated[str, Field(max_length=1024)] = ""

    return_full_text: bool = False
    details: bool = False
    top_n_tokens: Annotated[int, Field(ge=0, le=20), RejectBool] = 0

    @property
    def constrained(self) -> bool:
        return any(getattr(self, name) is not None for name in CONSTRAINT_PARAMETERS)

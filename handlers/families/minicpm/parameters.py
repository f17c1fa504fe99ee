"""The parameters and defaults of the reference implementation's `chat()` method."""

from collections.abc import Mapping
from typing import Annotated, Any, cast

from pydantic import AfterValidator, BaseModel, Field

from handlers.errors import RequestError
from handlers.families.minicpm.versions import VersionConfig
from handlers.models.vision.resampler import NO_TEMPORAL_ID
from handlers.request import Parameters, Request
from handlers.request.names import RawParameters
from handlers.request.parameters import PositiveInt32, RejectBool, Temperature
from handlers.request.resolve import validate_parameters

MAX_NEW_TOKENS = 16_384
MAX_INPUT_TOKENS = 20_480
MAX_SLICES = 64
MAX_GROUP_FRAMES = 16

_TemporalId = Annotated[int, Field(ge=NO_TEMPORAL_ID, le=2**24), RejectBool]  # exact in float32
_FrameGroup = Annotated[tuple[_TemporalId, ...], Field(min_length=1, max_length=MAX_GROUP_FRAMES)]


def _make_clamp_validator(limit: int) -> AfterValidator:
    return AfterValidator(lambda value: min(value, limit))


class MiniCPMParameters(Parameters):
    max_new_tokens: Annotated[PositiveInt32, _make_clamp_validator(MAX_NEW_TOKENS)] | None = None
    max_inp_length: Annotated[PositiveInt32, _make_clamp_validator(MAX_INPUT_TOKENS)] = (
        MAX_INPUT_TOKENS
    )
    sampling: bool = True  # only selects one of two sets of defaults
    system_prompt: str = ""
    max_slice_nums: Annotated[int, Field(ge=1, le=MAX_SLICES), RejectBool] | None = None
    use_image_id: bool | None = None
    temporal_ids: tuple[_FrameGroup, ...] = ()
    choose_fps: Annotated[float, Field(ge=0.001, le=1000), RejectBool] | None = None
    force_packing: Annotated[int, Field(ge=1, le=6), RejectBool] | None = None


class _DecodingMode(BaseModel):
    sampling: bool = True
    do_sample: bool | None = None
    temperature: Temperature | None = None


def get_chat_defaults(
    version_config: VersionConfig, explicit_parameters: Mapping[str, Any]
) -> dict[str, Any]:
    defaults = {"max_new_tokens": 2048, "max_inp_length": version_config.max_inp_length}
    mode = validate_parameters(_DecodingMode, RawParameters(dict(explicit_parameters)))
    if mode.sampling:
        sampling = {"do_sample": True, "temperature": 0.7, "top_p": 0.8, "top_k": 100}
        return defaults | sampling | {"repetition_penalty": version_config.repetition_penalty}
    if mode.do_sample is False or mode.temperature == 0:  # greedy decoding takes precedence
        return defaults
    return defaults | {"do_sample": False, "num_beams": 3, "repetition_penalty": 1.2}


def validate_request(request: Request, version_config: VersionConfig) -> None:
    parameters = cast(MiniCPMParameters, request.parameters)
    if parameters.enable_thinking and not version_config.supports_thinking:
        raise RequestError("enable_thinking: only MiniCPM-V 4.5 supports thinking mode; omit it")
    for name in ("temporal_ids", "force_packing"):
        if getattr(parameters, name) and not version_config.supports_frame_packing:
            raise RequestError(f"{name}: only MiniCPM-V 4.5 supports frame packing; omit it")
    if num_ids := sum(map(len, parameters.temporal_ids)):
        for conversation in request.conversations:
            messages = () if isinstance(conversation, str) else conversation
            parts = (part for message in messages for part in message.parts)
            num_images = sum(
                not isinstance(part, str) and part.modality == "image" for part in parts
            )
            if num_images != num_ids:
                raise RequestError(
                    f"temporal_ids: there are {num_ids} ids for {num_images} images; "
                    "provide one id per image in the conversation, with [-1] for a still image"
                )

"""Request fields that the OpenAI API does not define, in each server's own syntax."""

import json
from typing import Literal

from benchmarks.inputs import Json

Dialect = Literal["ours", "vllm", "llama.cpp", "openai"]

DIALECT_BY_NAME_PREFIX: dict[str, Dialect] = {
    "ours": "ours",
    "release": "ours",
    "baseline": "ours",
    "vllm": "vllm",
    "llama": "llama.cpp",
}


class UnsupportedWorkloadError(Exception):
    """The server's dialect cannot express the workload's requests."""


def get_dialect(server_name: str) -> Dialect:
    for prefix, dialect in DIALECT_BY_NAME_PREFIX.items():
        if server_name.lower().startswith(prefix):
            return dialect
    return "openai"


def make_length_fields(dialect: Dialect, num_tokens: int) -> Json:
    """Return the fields that prevent a completion from stopping before `num_tokens`."""
    return {"min_new_tokens": num_tokens} if dialect == "ours" else {"ignore_eos": True}


def make_choice_fields(dialect: Dialect, labels: list[str]) -> Json:
    """Return the fields that restrict a completion to one of `labels`."""
    match dialect:
        case "ours":
            return {"choices": labels}
        case "vllm":
            return {"structured_outputs": {"choice": labels}}
        case "llama.cpp":
            return {"grammar": "root ::= " + " | ".join(map(json.dumps, labels))}
    raise UnsupportedWorkloadError(f"the {dialect} dialect has no choice constraint")


def make_schema_fields(schema: Json) -> Json:
    json_schema = {"name": "output", "schema": schema}
    return {"response_format": {"type": "json_schema", "json_schema": json_schema}}

"""The access level, region and printed plan of `handlers deploy`."""

from enum import StrEnum
from typing import TYPE_CHECKING

from handlers.cli.console import CommandError, console
from handlers.cli.hardware import get_memory_gb

if TYPE_CHECKING:
    from huggingface_hub import InferenceEndpoint

    from handlers.cli.hub import Deployment


class Region(StrEnum):
    us = "us"
    eu = "eu"


class Access(StrEnum):
    private = "private"
    authenticated = "authenticated"
    public = "public"


ALLOWED_CLIENTS = {
    Access.private: "only the owner, or the members of the owning organization",
    Access.authenticated: "anyone with a Hugging Face account",
    Access.public: "anyone, without a token",
}


def format_page_url(endpoint: "InferenceEndpoint") -> str:
    return f"https://endpoints.huggingface.co/{endpoint.namespace}/endpoints/{endpoint.name}"


def resolve_access(requested: Access | None, endpoint: "InferenceEndpoint | None") -> Access:
    """Return the resulting access level. The Hub client cannot change an existing one."""
    if endpoint is None:
        return requested or Access.private
    # Older endpoints report `authenticated` as `protected`.
    current = Access.__members__.get(endpoint.type, Access.authenticated)
    if requested not in (None, current):
        raise CommandError(
            f"--access {requested}: endpoint {endpoint.name} is {current}, and an update cannot "
            f"change its access level; {_format_access_instructions(endpoint)}"
        )
    return current


def warn_if_open(deployment: "Deployment", endpoint: "InferenceEndpoint") -> None:
    if deployment.access != Access.private:
        console.print(
            f"Warning: endpoint {endpoint.name} is open to {ALLOWED_CLIENTS[deployment.access]}, "
            f"at your expense, and remains open after this update. To make it private, "
            f"{_format_access_instructions(endpoint)}.",
            style="bold yellow",
        )


def print_plan(deployment: "Deployment", endpoint: "InferenceEndpoint | None") -> None:
    scaling = [f"{deployment.min_replicas} to {deployment.max_replicas}"]
    if deployment.min_replicas == 0:
        scaling.append(f"scale to zero after {deployment.idle_minutes} idle minutes")
    if deployment.max_replicas > max(1, deployment.min_replicas):
        scaling.append(
            f"scale up above {deployment.scaling_threshold} pending requests per replica"
        )
    hardware_text = "not selected: the hardware list requires a Hub token"
    if hardware := deployment.hardware:
        hardware_text = (
            f"{hardware.instance_type} {hardware.instance_size}, {get_memory_gb(hardware):g} GB, "
            f"${hardware.price_per_hour:.2f} per replica-hour"
        )
    endpoint_id = f"{deployment.namespace}/{deployment.endpoint_name}"
    rows = {
        "Repository": f"{deployment.repo_id}: {len(deployment.files)} files",
        "Endpoint": f"{endpoint_id} (update)" if endpoint else endpoint_id,
        "Access": f"{deployment.access}: {ALLOWED_CLIENTS[deployment.access]}",
        "Hardware": hardware_text,
        "Region": deployment.region or "unchanged",
        "Replicas": ", ".join(scaling),
        "Variables": " ".join(f"{name}={value}" for name, value in deployment.variables.items()),
        "Secrets": ", ".join(deployment.secrets),
    }
    for label, value in rows.items():
        console.print(f"{label:<12}{value or 'none'}")


def _format_access_instructions(endpoint: "InferenceEndpoint") -> str:
    return (
        f"change its authentication setting at {format_page_url(endpoint)}, or run "
        f"`hf endpoints delete {endpoint.name} --namespace {endpoint.namespace}` and deploy again"
    )

"""`handlers deploy`: upload a bundle, create or update an endpoint, and send a test request."""

import json
import os
import re
import shlex
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from handlers.cli.bundle import FileChanges, ForceOption, collect_bundle_files
from handlers.cli.console import CommandError, console
from handlers.cli.hardware import (
    GB,
    HardwareRequest,
    Placement,
    estimate_loaded_bytes,
    estimate_weight_bytes,
    select_hardware,
)
from handlers.cli.options import SettingsOption, build_endpoint_settings, build_endpoint_variables
from handlers.cli.plan import Access, Region, print_plan, resolve_access, warn_if_open
from handlers.cli.preflight import PreflightReport, print_skipped_checks, validate_checkpoint
from handlers.errors import HandlersError

if TYPE_CHECKING:
    from huggingface_hub import HfApi, ModelInfo

    from handlers.cli.hub import Deployment

TEST_REQUEST = {"inputs": "Hello", "parameters": {"max_new_tokens": 8}}
# hf-serve imports a repository's handler.py only with this. The handler runs no checkpoint code.
HOST_VARIABLES = {"TRUST_REMOTE_CODE": "true"}


def deploy_model(
    model: Annotated[str, typer.Argument(help="The model's Hub id.", show_default=False)],
    repo_id: Annotated[
        str, typer.Option("--repo", metavar="USER/NAME", help="The repository for the handler.")
    ],
    name: Annotated[
        str | None, typer.Option(help="The endpoint name.", show_default="the repository name")
    ] = None,
    access: Annotated[
        Access | None,
        typer.Option(help="Who can call a new endpoint.", show_default="private"),
    ] = None,
    gpu: Annotated[
        str | None,
        typer.Option(help="The GPU type, such as nvidia-l4.", show_default="by model size"),
    ] = None,
    num_gpus: Annotated[
        int | None, typer.Option(min=1, help="GPUs per replica.", show_default="1")
    ] = None,
    cpu: Annotated[bool, typer.Option("--cpu", help="Use a CPU instance.")] = False,
    num_cpus: Annotated[
        int | None,
        typer.Option(min=1, help="vCPUs per replica. Implies --cpu.", show_default="by model size"),
    ] = None,
    region: Annotated[
        Region | None, typer.Option(help="The region.", show_default="us, or the current one")
    ] = None,
    min_replicas: Annotated[int, typer.Option(min=0, help="0 enables scale-to-zero.")] = 0,
    max_replicas: Annotated[int, typer.Option(min=1, help="The autoscaling limit.")] = 1,
    idle_minutes: Annotated[int, typer.Option(min=1, help="The scale-to-zero timeout.")] = 15,
    pending_requests: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="The scale-up threshold, in pending requests per replica.",
            show_default="a quarter of the maximum batch size",
        ),
    ] = None,
    assignments: SettingsOption = None,
    secret_names: Annotated[
        list[str] | None,
        typer.Option(
            "--secret", metavar="NAME", help="Copy an environment variable as a secret. Repeatable."
        ),
    ] = None,
    timeout_s: Annotated[
        float, typer.Option("--wait", min=0, help="The startup timeout in seconds.")
    ] = 1800,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plan and exit.")] = False,
    confirmed: Annotated[bool, typer.Option("--yes", "-y", help="Skip confirmation.")] = False,
    force: ForceOption = False,
) -> None:
    """Create or update an Inference Endpoint for a model, and test it."""
    from huggingface_hub import HfApi, get_token

    from handlers.cli import hub

    hub.validate_client_version()
    endpoint_name = _resolve_endpoint_name(repo_id, name)
    if Path(model).is_dir():
        raise CommandError(f"{model} is a directory; run `hf upload` and pass the Hub id")
    if min_replicas > max_replicas:
        raise CommandError(f"--min-replicas {min_replicas} exceeds --max-replicas {max_replicas}")
    hardware_request = HardwareRequest.from_options(gpu, num_gpus, cpu, num_cpus)
    variables = build_endpoint_variables(assignments) | HOST_VARIABLES
    secrets = _read_secrets(secret_names or [])
    token = get_token()
    if not token and not dry_run:
        raise CommandError("no Hub token found; run `hf auth login`, or set HF_TOKEN")
    settings = build_endpoint_settings(assignments)

    with _redact_secrets([token, *secrets.values()]):
        api, namespace = HfApi(), repo_id.partition("/")[0]
        report = validate_checkpoint(model, settings)
        weight_repos = _fetch_weight_repos(api, report)
        weight_bytes = sum(map(estimate_weight_bytes, weight_repos))
        if model == repo_id and not settings.revision:
            del weight_repos[0]  # The platform mounts this repository, so it is not downloaded.
        else:
            variables["HANDLERS_MODEL"] = model
        if token and any(repo.private or repo.gated for repo in weight_repos):
            secrets.setdefault("HF_TOKEN", token)

        endpoint = hub.find_endpoint(api, namespace, endpoint_name) if token else None
        if endpoint is None:
            region = region or Region.us
        elif endpoint.repository != repo_id and not force:
            raise CommandError(
                f"endpoint {endpoint_name} serves {endpoint.repository}; "
                f"use another --name, or pass --force to point it at {repo_id}"
            )
        hardware = None
        if token:
            hardware = select_hardware(
                api.list_inference_endpoints_hardware(namespace=namespace),
                hardware_request,
                estimate_loaded_bytes(weight_bytes, settings, hardware_request),
                Placement.from_endpoint(endpoint, region),
            )
        max_batch_size = min(settings.max_running_sequences, settings.max_concurrent_requests)
        deployment = hub.Deployment(
            repo_id=repo_id,
            endpoint_name=endpoint_name,
            files=collect_bundle_files(report.family, quantized=settings.load_bits < 16),
            access=resolve_access(access, endpoint),
            hardware=hardware,
            region=region,
            min_replicas=min_replicas,
            max_replicas=max_replicas,
            idle_minutes=idle_minutes,
            scaling_threshold=pending_requests or max(1, max_batch_size // 4),
            variables=variables,
            secrets=secrets,
        )
        console.print(f"Model       {model}: {report.family} family, {weight_bytes / GB:.1f} GB")
        print_plan(deployment, endpoint)
        print_skipped_checks(report)
        if endpoint:
            warn_if_open(deployment, endpoint)
        if dry_run:
            console.print("Dry run: nothing was changed.")
            return

        changes, is_private = hub.plan_upload(api, deployment, force)
        if not is_private:
            console.print(f"{repo_id} is public and will remain public.", style="yellow")
        if not confirmed:
            verb = "Update" if endpoint else "Create"
            question = f"{verb} the endpoint? It is billed while a replica runs"
            typer.confirm(question, abort=True, err=True)
        url = _apply_deployment(api, deployment, changes, timeout_s, is_update=bool(endpoint))
        _send_test_request(url, deployment, timeout_s)


def _resolve_endpoint_name(repo_id: str, name: str | None) -> str:
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repo_id, re.ASCII):
        raise CommandError("--repo: expected USER/NAME, such as my-account/magma-handler")
    name = name or re.sub("[^a-z0-9]+", "-", repo_id.partition("/")[2].lower())[:32].strip("-")
    if not re.fullmatch("[a-z0-9][a-z0-9-]*", name):
        raise CommandError("--name: expected lowercase letters, digits and hyphens")
    return name


def _read_secrets(names: list[str]) -> dict[str, str]:
    if not all(os.environ.get(name) for name in names):
        # The message omits the name, because the user may have passed the secret's value.
        raise CommandError(
            "--secret: expected the name of a non-empty environment variable, such as HF_TOKEN"
        )
    return {name: os.environ[name] for name in names}


@contextmanager
def _redact_secrets(secrets: Iterable[str | None]) -> Iterator[None]:
    """Reraise errors as `CommandError` without `secrets`: an API error can echo the request."""
    try:
        yield
    except (typer.Exit, typer.Abort):
        raise
    except Exception as error:  # The Hub client also raises its HTTP library's exceptions.
        message = (
            str(error) if isinstance(error, HandlersError) else f"{type(error).__name__}: {error}"
        )
        for secret in filter(None, secrets):
            message = message.replace(secret, "***")
        raise CommandError(message) from None


def _fetch_weight_repos(api: "HfApi", report: PreflightReport) -> list["ModelInfo"]:
    """Return the repositories that the endpoint loads, with the model's first."""
    for checkpoint in report.checkpoints:
        if checkpoint.is_local:
            raise CommandError(
                f"the model needs the local directory {checkpoint.name}, which the endpoint "
                "cannot read; set base_model or encoder to a Hub id"
            )
    return [
        api.model_info(checkpoint.name, revision=checkpoint.revision, files_metadata=True)
        for checkpoint in report.checkpoints
    ]


def _apply_deployment(
    api: "HfApi",
    deployment: "Deployment",
    changes: FileChanges,
    timeout_s: float,
    *,
    is_update: bool,
) -> str:
    """Upload the bundle, create or update the endpoint, and return its URL."""
    from handlers.cli import hub

    columns = (SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True) as progress:
        task_id = progress.add_task("Uploading the handler")
        revision = hub.upload_changes(api, deployment.repo_id, changes)
        configure_endpoint = hub.update_endpoint if is_update else hub.create_endpoint
        endpoint = configure_endpoint(api, deployment, revision)
        verb = "Updated" if is_update else "Created"
        console.print(f"{verb} {deployment.endpoint_name}. Ctrl-C does not stop the endpoint.")
        return hub.wait_for_url(
            endpoint,
            timeout_s,
            lambda status: progress.update(task_id, description=f"Endpoint status: {status}"),
        )


def _send_test_request(url: str, deployment: "Deployment", timeout_s: float) -> None:
    """Send TEST_REQUEST, then print the URL and an equivalent `curl` command."""
    from handlers.cli.remote import RemoteHandler

    try:
        with closing(RemoteHandler(url, timeout_s)) as remote_handler:
            response = remote_handler(TEST_REQUEST)
    except HandlersError as error:
        raise CommandError(
            f"{url} is running and billed, but the test request failed: {error}"
        ) from None
    console.print(f"The test request returned {json.dumps(response)}")
    headers = ["Authorization: Bearer $HF_TOKEN", "Content-Type: application/json"]
    if "HANDLERS_API_KEY" in deployment.secrets:
        headers.append("X-API-Key: $HANDLERS_API_KEY")
    header_options = " ".join(f'-H "{header}"' for header in headers)
    print(url)
    print(f"curl {shlex.quote(url)} {header_options} -d {shlex.quote(json.dumps(TEST_REQUEST))}")

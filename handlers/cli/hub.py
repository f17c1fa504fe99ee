"""Hub and Inference Endpoints API calls for `handlers deploy`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import huggingface_hub
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, InferenceEndpoint
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError
from tenacity import RetryError, Retrying, retry_if_result, stop_after_delay, wait_fixed

from handlers.cli.bundle import MANIFEST_PATH, FileChanges, plan_changes
from handlers.cli.console import CommandError
from handlers.cli.plan import Access, Region, format_page_url

if TYPE_CHECKING:
    from huggingface_hub import InferenceEndpointHardware

MIN_CLIENT_VERSION = "2.10"
POLL_INTERVAL_S = 5.0
READY_STATUSES = ("running", "scaledToZero")
FAILED_STATUSES = ("failed", "updateFailed", "paused")
PERMANENT_HTTP_STATUSES = (401, 403, 404)  # The token was revoked, or the endpoint was deleted.
MAX_PERMANENT_POLL_ERRORS = 5  # Consecutive polls.


@dataclass(frozen=True)
class Deployment:
    repo_id: str
    endpoint_name: str
    files: Mapping[str, bytes]
    access: Access
    hardware: "InferenceEndpointHardware | None"  # None only in a dry run without a token.
    region: Region | None  # None keeps the region of an existing endpoint.
    min_replicas: int
    max_replicas: int
    idle_minutes: int
    scaling_threshold: int  # Pending requests per replica.
    variables: Mapping[str, str]
    secrets: Mapping[str, str] = field(repr=False)

    @property
    def namespace(self) -> str:
        return self.repo_id.partition("/")[0]


def is_client_supported() -> bool:
    return hasattr(HfApi, "list_inference_endpoints_hardware")  # Added in MIN_CLIENT_VERSION.


def validate_client_version() -> None:
    if not is_client_supported():
        raise CommandError(
            f"deploy requires huggingface_hub>={MIN_CLIENT_VERSION}, but "
            f"{huggingface_hub.__version__} is installed; "
            "run `pip install --upgrade huggingface_hub transformers`"
        )


def plan_upload(api: HfApi, deployment: Deployment, force: bool) -> tuple[FileChanges, bool]:
    """Return the changes to commit, and whether the repository is (or will be) private."""
    try:
        repo_info = api.model_info(deployment.repo_id, files_metadata=True)
    except RepositoryNotFoundError:
        return plan_changes(deployment.files, {}, b"", force), True
    digests = {file.rfilename: file.blob_id or "" for file in repo_info.siblings or ()}
    manifest = b""
    if MANIFEST_PATH in digests:
        path = api.hf_hub_download(deployment.repo_id, MANIFEST_PATH, revision=repo_info.sha)
        manifest = Path(path).read_bytes()
    return plan_changes(deployment.files, digests, manifest, force), bool(repo_info.private)


def upload_changes(api: HfApi, repo_id: str, changes: FileChanges) -> str:
    """Commit `changes`, creating a private repository if needed, and return the commit hash."""
    api.create_repo(repo_id, private=True, exist_ok=True)
    additions = [CommitOperationAdd(path, data) for path, data in changes.writes.items()]
    deletions = [CommitOperationDelete(path) for path in changes.deletions]
    return api.create_commit(
        repo_id, [*additions, *deletions], commit_message="Update the handler"
    ).oid


def find_endpoint(api: HfApi, namespace: str, name: str) -> InferenceEndpoint | None:
    try:
        return api.get_inference_endpoint(name, namespace=namespace)
    except HfHubHTTPError as error:
        if error.response.status_code == 404:
            return None
        raise


def create_endpoint(api: HfApi, deployment: Deployment, revision: str) -> InferenceEndpoint:
    options = _build_endpoint_options(deployment, revision)
    return api.create_inference_endpoint(
        deployment.endpoint_name, type=deployment.access.value, **options
    )


def update_endpoint(api: HfApi, deployment: Deployment, revision: str) -> InferenceEndpoint:
    options = _build_endpoint_options(deployment, revision)
    endpoint = api.update_inference_endpoint(deployment.endpoint_name, **options)
    return endpoint.resume() if endpoint.status == "paused" else endpoint


def wait_for_url(
    endpoint: InferenceEndpoint, timeout_s: float, on_status: Callable[[str], None]
) -> str:
    """Poll until the endpoint is running or scaled to zero, and return its URL."""
    page = format_page_url(endpoint)
    poll_error: Exception | None = None
    permanent_error_count = 0

    def fetch_url() -> str:
        """Return the URL, or an empty string if the endpoint is not ready or the poll failed."""
        nonlocal poll_error, permanent_error_count
        try:
            endpoint.fetch()
        except Exception as error:  # The Hub client also raises its HTTP library's exceptions.
            is_permanent = (
                isinstance(error, HfHubHTTPError)
                and error.response.status_code in PERMANENT_HTTP_STATUSES
            )
            poll_error = error
            permanent_error_count = permanent_error_count + 1 if is_permanent else 0
            if permanent_error_count == MAX_PERMANENT_POLL_ERRORS:
                raise CommandError(
                    f"cannot get the status of the endpoint, which may be billed; see {page}. "
                    f"The last {permanent_error_count} polls failed: {error}"
                ) from None
            on_status(f"unknown ({type(error).__name__}); retrying")
            return ""
        poll_error, permanent_error_count = None, 0
        if endpoint.status in FAILED_STATUSES:
            status = endpoint.raw["status"]
            cause = status.get("errorMessage") or status.get("message") or "no error message"
            raise CommandError(f"endpoint status is {endpoint.status} ({cause}); see {page}")
        on_status(endpoint.status)
        return (endpoint.url or "") if endpoint.status in READY_STATUSES else ""

    retrying = Retrying(
        retry=retry_if_result(lambda url: not url),
        wait=wait_fixed(POLL_INTERVAL_S),
        stop=stop_after_delay(timeout_s),
    )
    try:
        return retrying(fetch_url)
    except RetryError:
        suffix = f". The last poll failed: {poll_error}" if poll_error else ""
        raise CommandError(
            f"the endpoint is still {endpoint.status} after {timeout_s:g} s, "
            f"and may be billed; monitor or pause it at {page}{suffix}"
        ) from None


def _build_endpoint_options(deployment: Deployment, revision: str) -> dict[str, Any]:
    assert deployment.hardware is not None
    return {
        "namespace": deployment.namespace,
        "repository": deployment.repo_id,
        "revision": revision,
        "framework": "pytorch",
        "task": "custom",
        "accelerator": deployment.hardware.accelerator,
        "instance_type": deployment.hardware.instance_type,
        "instance_size": deployment.hardware.instance_size,
        "region": deployment.region,
        "min_replica": deployment.min_replicas,
        "max_replica": deployment.max_replicas,
        "scale_to_zero_timeout": None if deployment.min_replicas else deployment.idle_minutes,
        "scaling_metric": "pendingRequests",
        "scaling_threshold": deployment.scaling_threshold,
        "env": dict(deployment.variables),
        "secrets": dict(deployment.secrets),
    }

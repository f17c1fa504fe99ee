"""`handlers batch`: process a JSONL file of requests into a JSONL file of responses."""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from rich.progress import MofNCompleteColumn, Progress

from handlers.cli.batch_dispatch import BatchInterrupted, iter_results
from handlers.cli.batch_files import delete_backups, find_backups, list_managed_paths
from handlers.cli.batch_input import FORMAT_HINT, index_requests, read_request_lines
from handlers.cli.batch_store import BatchResult, BatchStore, BatchSummary, open_store
from handlers.cli.batch_target import Target, create_target, list_changes
from handlers.cli.console import CommandError, console
from handlers.cli.options import SettingsOption, parse_settings
from handlers.settings import Settings

MAX_PRINTED_ERRORS = 5
SYNC_INTERVAL_S = 1.0
FAILED_REQUESTS_EXIT_CODE = 3


def run_batch(
    model_or_url: Annotated[
        str, typer.Argument(help="A Hub id, a checkpoint directory or an endpoint URL.")
    ],
    input_path: Annotated[
        Path,
        typer.Argument(
            metavar="REQUESTS", exists=True, dir_okay=False, help="One request body per line."
        ),
    ],
    output_path: Annotated[
        Path, typer.Option("--output", "-o", dir_okay=False, help="One response per line.")
    ],
    concurrency: Annotated[int, typer.Option(min=1, help="Maximum concurrent requests.")] = 128,
    timeout_s: Annotated[
        float, typer.Option("--wait", min=0, help="Seconds to retry an unavailable endpoint.")
    ] = 1200,
    restart: Annotated[
        bool, typer.Option("--restart", help="Replace the output instead of resuming.")
    ] = False,
    allow_mixed: Annotated[
        bool, typer.Option("--allow-mixed", help="Resume with another model, URL or settings.")
    ] = False,
    assignments: SettingsOption = None,
) -> None:
    """Process a file of requests in order. Rerun the command to resume after an interruption."""
    output_path = _resolve_output_path(input_path, output_path)
    settings = Settings(**parse_settings(assignments))
    line_numbers = index_requests(input_path)
    if not line_numbers:
        raise CommandError(f"{input_path} is empty; {FORMAT_HINT}")

    with (
        closing(create_target(model_or_url, assignments, settings, timeout_s)) as target,
        open_store(output_path, line_numbers, restart) as store,
    ):
        check_target = partial(_check_target, target, store, settings, allow_mixed)
        is_target_known = check_target()
        store.select_pending()
        _print_resume_state(store, len(line_numbers))
        with _report_resumable_errors(store, restart):
            if store.pending_keys:
                target.load_model()
                keys = frozenset(store.pending_keys)
                lines = (line for line in read_request_lines(input_path) if line.key in keys)
                _store_results(
                    iter_results(target, settings, lines, concurrency),
                    store,
                    len(line_numbers),
                    # An endpoint that is still starting cannot report its model.
                    on_first_response=None if is_target_known else check_target,
                )
            if index_requests(input_path) != line_numbers:
                raise CommandError(f"{input_path} was modified during the run")
            if store.is_restart_deferred:
                console.print(
                    f"0 succeeded and {len(line_numbers)} failed; {output_path} is unchanged"
                )
                raise typer.Exit(FAILED_REQUESTS_EXIT_CODE)
            summary = store.finish_output()
        if not summary.num_failed:
            delete_backups(output_path)
        _print_summary(store, summary)
    if summary.num_failed:
        raise typer.Exit(FAILED_REQUESTS_EXIT_CODE)


def _resolve_output_path(input_path: Path, output_path: Path) -> Path:
    """Validate both paths. Resolve a symlink, so that all of its aliases share one lock."""
    if not input_path.is_file():
        raise CommandError(f"{input_path} is a pipe, which cannot be resumed; save it to a file")
    resolved_path = output_path.resolve() if output_path.is_symlink() else output_path
    if output_path.exists() and not output_path.is_file():
        raise CommandError(f"--output: {output_path} must be a regular file")
    for path in list_managed_paths(resolved_path):
        if path.exists() and path.samefile(input_path):
            raise CommandError(f"--output: {path} is the input file and would be overwritten")
    return resolved_path


def _check_target(target: Target, store: BatchStore, settings: Settings, allow_mixed: bool) -> bool:
    """Reject a target that differs from the stored one. Return whether it is fully known."""
    previous, current = store.index.target or {}, target.describe_target()
    changes = list_changes(previous, current)
    if changes and store.index.get_response_keys() and not allow_mixed:
        raise CommandError(
            f"cannot resume {store.output.path}: {'; '.join(changes)}. Use another --output, "
            "or pass --restart to replace its responses or --allow-mixed to keep them"
        )
    known_values = {name: value for name, value in current.items() if value is not None}
    description = known_values if changes else previous | known_values
    store.set_target(description, settings.model_dump_json())
    return known_values == current


def _store_results(
    results: Generator[BatchResult | None, None, None],
    store: BatchStore,
    num_requests: int,
    on_first_response: Callable[[], object] | None,
) -> None:
    num_failed, sync_time = 0, time.monotonic()
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with closing(results), Progress(*columns, console=console) as progress:
        num_completed = num_requests - len(store.pending_keys)
        task_id = progress.add_task("Generating", total=num_requests, completed=num_completed)
        for result in results:
            if result is not None:
                if on_first_response and "reply" in result.record:
                    on_first_response()
                    on_first_response = None
                store.add_result(result)
                if (
                    "error" in result.record
                    and (num_failed := num_failed + 1) <= MAX_PRINTED_ERRORS
                ):
                    console.print("Line {line}: {error}".format(**result.record), style="yellow")
                progress.advance(task_id)
            if time.monotonic() - sync_time >= SYNC_INTERVAL_S:
                store.sync_writes()
                sync_time = time.monotonic()


@contextmanager
def _report_resumable_errors(store: BatchStore, restart: bool) -> Iterator[None]:
    """Print what is saved, and how to resume, if the run stops early."""
    try:
        yield
    except CommandError as error:
        console.print(f"Error: {error}", style="red")
        if store.is_restart_deferred:
            console.print(f"{store.output.path} is unchanged")
        elif num_saved := len(store.index.get_response_keys()):
            console.print(
                f"{num_saved} responses are saved in {store.output.path} and its journal; "
                f"rerun the command{' without --restart' if restart else ''} to resume"
            )
        _print_backups(store)
        store.sync_writes()
        raise typer.Exit(error.exit_code if isinstance(error, BatchInterrupted) else 1) from None


def _print_resume_state(store: BatchStore, num_requests: int) -> None:
    path = store.output.path
    if num_corrupt_lines := store.index.num_corrupt_lines:
        console.print(f"Ignoring {num_corrupt_lines} corrupt lines of {path}", style="yellow")
    if num_completed := num_requests - len(store.pending_keys):
        console.print(f"{path} already has {num_completed} of {num_requests} records")
    if store.index.target is None and store.index.get_response_keys():
        console.print(
            f"No journal records which model wrote {path}; assuming that it is the same model",
            style="yellow",
        )


def _print_summary(store: BatchStore, summary: BatchSummary) -> None:
    if summary.num_unmatched:
        console.print(
            f"{summary.num_unmatched} responses match no input line and are kept in "
            f"{store.journal.path}"
        )
    _print_backups(store)
    if summary.num_retryable:
        console.print(f"{summary.num_retryable} failures are transient; a rerun retries them")
    console.print(
        f"{summary.num_succeeded} succeeded and {summary.num_failed} failed; "
        f"output in {store.output.path}"
    )


def _print_backups(store: BatchStore) -> None:
    for path in find_backups(store.output.path).values():
        console.print(f"The output from before --restart is kept in {path}")

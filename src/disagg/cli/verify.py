"""`disagg verify`."""

import dataclasses
from typing import Any

from disagg.cli.output import console, print_json, print_table, yes_or_no
from disagg.config.loading import Loaded
from disagg.config.values import format_size
from disagg.verify.results import PromptResult, ReferenceComparison, VerifyReport
from disagg.verify.run import verify_cluster

_COLUMNS = ("prompt", "cached", "drafts", "path", "moved", "bytes", "cache diff", "logit diff", "tokens", "result")


def run_verify(loaded: Loaded, ray: str | None, as_json: bool) -> bool:
    """Whether it passed."""
    report = verify_cluster(loaded, ray, console(progress=True))
    if as_json:
        print_json(_report_json(report))
    else:
        _print_report(report)
    return report.passed


def _report_json(report: VerifyReport) -> dict[str, Any]:
    return {
        "model": report.model,
        "passed": report.passed,
        "gateway_agrees": report.gateway_agrees,
        "nothing_in_use": report.nothing_in_use,
        "prompts": [_prompt_json(result) for result in report.prompts],
    }


def _prompt_json(result: PromptResult) -> dict[str, Any]:
    """One flat object, whose `passed` is the prompt's and not only its comparison's."""
    fields = dataclasses.asdict(result)
    comparison = fields.pop("comparison") or {}
    comparison.pop("passed", None)
    return {**fields, "passed": result.passed, **comparison}


def _print_report(report: VerifyReport) -> None:
    print_table(_COLUMNS, map(_prompt_row, report.prompts))
    print("\ncached: tokens reused by prefill, and by decode. drafts: accepted, of those proposed.\n")
    failures = [result for result in report.prompts if not result.passed]
    for result in failures:
        cause = result.error or f"it differs, with {result.recomputed_tokens} of its tokens run by decode"
        print(f"The {result.prompt_tokens}-token prompt, {result.prefill_worker} to {result.decode_worker}: {cause}.")
    print(f"The gateway gives the same tokens: {yes_or_no(report.gateway_agrees)}.")
    print(f"Every block and slot is free again: {yes_or_no(report.nothing_in_use)}.")
    verdict = "PASSED" if report.passed else "FAILED"
    total = len(report.prompts)
    print(f"{verdict}: {total - len(failures)} of {total} prompts agree on {report.model}.")


def _prompt_row(result: PromptResult) -> list[object]:
    return [
        result.prompt_tokens,
        f"{result.prefill_cached_tokens}, {result.decode_cached_tokens}",
        f"{result.accepted_draft_tokens}/{result.draft_tokens}",
        result.transport or "-",
        format_size(result.kv_bytes + result.state_bytes),
        *_comparison_cells(result.comparison),
        "ok" if result.passed else "FAILED",
    ]


def _comparison_cells(comparison: ReferenceComparison | None) -> list[str]:
    if comparison is None:
        return ["-", "-", "-", "-"]
    return [
        _equality_cell(comparison.bytes_equal),
        _error_cell(comparison.cache_error),
        _error_cell(comparison.logit_error),
        _equality_cell(comparison.tokens_equal),
    ]


def _equality_cell(is_equal: bool | None) -> str:
    if is_equal is None:
        return "-"
    return "equal" if is_equal else "DIFFER"


def _error_cell(error: float | None) -> str:
    return "-" if error is None else f"{error:.0e}"

"""The timed rows, printed as Markdown."""

from collections.abc import Sequence

from benchmarks.case import FLOOR, JAXINFO
from benchmarks.cases import CASES
from benchmarks.harness import Harness, Outcome


def format_milliseconds(seconds: float) -> str:
    value = seconds * 1e3
    return f"{value:,.0f} ms" if value >= 100 else f"{value:.3g} ms"


def _format_details(outcomes: dict[str, Outcome]) -> list[str]:
    lines = ["| Library | Median | ÷ jaxinfo | First call | Scratch |", "|---|--:|--:|--:|--:|"]
    for name, outcome in outcomes.items():
        if outcome.error:
            lines.append(f"| {name} | {outcome.error} | | | |")
            continue
        scratch = (
            "" if outcome.scratch_bytes is None else f"{outcome.scratch_bytes / 2**20:.1f} MiB"
        )
        ratio = outcome.median / outcomes[JAXINFO].median
        lines.append(
            f"| {name} | {format_milliseconds(outcome.median)} | {ratio:.2f} "
            f"| {outcome.first_call_seconds:.1f} s | {scratch} |"
        )
    return lines


def _format_summary_row(title: str, outcomes: dict[str, Outcome]) -> str:
    ours = outcomes[JAXINFO]
    peers = {k: v for k, v in outcomes.items() if k not in (JAXINFO, FLOOR) and not v.error}
    floor = format_milliseconds(outcomes[FLOOR].median) if FLOOR in outcomes else ""
    if not peers:
        return f"| {title} | {format_milliseconds(ours.median)} | | | {floor} |"
    name = min(peers, key=lambda name: peers[name].median)
    return (
        f"| {title} | {format_milliseconds(ours.median)} "
        f"| {name}, {format_milliseconds(peers[name].median)} "
        f"| {peers[name].median / ours.median:.2f}× | {floor} |"
    )


def print_report(names: Sequence[str], timeout: float) -> None:
    summary = ["| Work | jaxinfo | Fastest peer | Speed-up | Floor |", "|---|--:|--:|--:|--:|"]
    harness = Harness(timeout)
    try:
        for name in names:
            outcomes = harness.run(name)
            if outcomes[JAXINFO].error:
                raise SystemExit(f"jaxinfo on {name}: {outcomes[JAXINFO].error}")
            print(
                f"### {CASES[name].title}\n", *_format_details(outcomes), "", sep="\n", flush=True
            )
            summary.append(_format_summary_row(CASES[name].title, outcomes))
    finally:
        harness.close()
    print("### Summary\n", *summary, "", sep="\n")

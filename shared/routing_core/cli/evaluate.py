"""`routing eval` and `routing calibrate`"""

import time
import warnings
from typing import Any

from rich import box, progress
from rich.table import Table

from routing_core.cli.arguments import add_options
from routing_core.cli.terminal import console, printable
from routing_core.options import EvalOptions, LocalOptions

_LOG_SECONDS = 10


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "eval",
        help="compare the methods on your questions",
        description="With no --model or --base-url, each row's recorded samples are replayed.",
    )
    parser.add_argument("data", metavar="FILE", help="CSV, JSON or JSON Lines, or a benchmark's name")
    parser.add_argument(
        "--out", required=True, metavar="DIR", help="where the run is saved, and resumed from"
    )
    parser.add_argument("--json", action="store_true", help="print only the report, as JSON")
    parser.add_argument("--judge", metavar="MODEL", help="the model that grades by rubric")
    parser.add_argument("--judge-base-url", metavar="URL", help="its server, if it is not local")
    add_options(parser, EvalOptions, "the evaluation")
    add_options(parser, LocalOptions, "the model and its paths", skip=("min_confidence", "calibrator"))
    parser.set_defaults(command=evaluate)

    parser = commands.add_parser("calibrate", help="turn an evaluation into a calibrator")
    parser.add_argument("folder", metavar="DIR", help="the --out of routing eval")
    parser.add_argument("--max-error", type=float, default=0.05, metavar="N", help="(default: 0.05)")
    parser.add_argument(
        "--delta", type=float, default=0.1, metavar="N", help="the chance of failing it (default: 0.1)"
    )
    parser.add_argument("--out", default="calibrator.json", metavar="FILE", help="(default: calibrator.json)")
    parser.set_defaults(command=calibrate)


def evaluate(
    data: str, out: str, json: bool, judge: str | None, judge_base_url: str | None, **given: Any
) -> None:
    from routing_core import evaluation
    from routing_core.evaluation.subjects import subject_for

    options = EvalOptions.take_from(given)
    name, url = given.pop("model", None), given.pop("base_url", None)
    options |= {"model": subject_for(name, url, **given)} if name or url else given
    if judge or judge_base_url:
        options["judge"] = subject_for(judge, judge_base_url, method="routing", k=1)
    errors, logged = console(stderr=True), time.monotonic()
    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    with progress.Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal) as bar:
        task = bar.add_task("", total=None)

        def advance(done: int, total: int) -> None:
            nonlocal logged
            bar.update(task, completed=done, total=total)
            if not errors.is_terminal and (done == total or time.monotonic() > logged + _LOG_SECONDS):
                logged = time.monotonic()
                errors.print(f"{done} of {total} done")

        try:
            report = evaluation.evaluate(data, out=out, progress=advance, **options)
        except KeyboardInterrupt:
            errors.print("Stopped. The same command carries on from here.")
            raise
    if json:
        print(report.model_dump_json(ensure_ascii=True))
    else:
        _show(report, out)


def _show(report: Any, folder: str) -> None:
    from routing_core.evaluation.tables import summary, tables

    out = console()
    out.width = out.width if out.is_terminal else 160
    out.print(printable("\n".join(summary(report))), soft_wrap=True)
    for table in tables(report):
        shown = Table(*table.header, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for row in table.rows:
            shown.add_row(*row)
        out.print(f"\n{table.title}", style="bold")
        out.print(shown)
    out.print(f"\nCharts and mistakes: {folder}/report.html", soft_wrap=True)


def calibrate(folder: str, max_error: float, delta: float, out: str) -> int:
    from routing_core import evaluation

    with warnings.catch_warnings(action="ignore", category=UserWarning):
        fitted = evaluation.calibrate(folder, max_error, delta)
    if not fitted.certified:
        console(stderr=True).print(
            f"{fitted.rows} rows cannot certify an error rate of {max_error:.1%}; the best they can is "
            f"{fitted.best_error:.1%}. Nothing was written. Add rows, or raise --max-error.",
            soft_wrap=True,
        )
        return 1
    fitted.save(out)
    console().print(
        f"Wrote {out}. Expect a coverage of {fitted.coverage:.1%}. With probability {1 - delta:.0%}, at most "
        f"{max_error:.1%} of the answers that it accepts are wrong.",
        soft_wrap=True,
    )
    return 0

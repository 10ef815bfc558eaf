"""A report as tables of text, which the terminal and the page both show."""

from dataclasses import dataclass

from routing_core.evaluation.metrics import Estimate
from routing_core.evaluation.report import Report, Slice


@dataclass(frozen=True)
class Table:
    title: str
    note: str
    header: list[str]
    rows: list[list[str]]


def percent(estimate: Estimate | None, sign: str = "") -> str:
    return _figure(estimate, 100, f"{sign}z.1f")


def _figure(estimate: Estimate | None, scale: int = 1, form: str = "z.3f") -> str:
    if estimate is None:
        return ""
    value, low, high = (format(scale * x, form) for x in (estimate.value, estimate.low, estimate.high))
    return f"{value} ({low} to {high})"


def _table(title: str, note: str, header: list[str], rows: list[list[str]]) -> Table:
    """Without the columns that have nothing in them."""
    kept = [index for index in range(len(header)) if any(row[index] for row in rows)]
    return Table(title, note, [header[i] for i in kept], [[row[i] for i in kept] for row in rows])


def _errors(part: Slice) -> str:
    right = part.accuracy
    return percent(right and Estimate(value=1 - right.value, low=1 - right.high, high=1 - right.low))


def summary(report: Report) -> list[str]:
    lines = [
        f"{report.settings['model'] or 'Recorded samples'}: {report.rows} questions, {report.k} paths each, "
        f"{report.failed} failed. Brackets hold 95% intervals."
    ]
    if report.output_tokens:
        lines.append(
            f"{report.input_tokens:,} tokens read and {report.output_tokens:,} written. "
            f"Paths cut off, %: {percent(report.truncated)}."
        )
    if report.score_correlation:
        lines.append(
            f"Correlation of a path's routing score with being right: {_figure(report.score_correlation)}."
        )
    if fit := report.noise_fit:
        lines.append(
            f"A sigmoid of a path's accuracy against noise goes from {fit.top:.0%} to {fit.floor:.0%}, "
            f"with its midpoint at {fit.midpoint:.3g} and R² {fit.r_squared:.2f}."
        )
    return lines + [f"{count} failed with {error}" for error, count in report.errors.items()]


def tables(report: Report) -> list[Table]:
    methods = report.methods.items()
    everything = [
        _table(
            "Methods, %",
            "Each answers every question. All but chain of thought choose among the same paths.",
            ["Method", "Right", "Over single pass", "Over self-consistency", "Tokens"],
            [
                [
                    name,
                    percent(m.accuracy),
                    percent(m.gain, "+"),
                    percent(m.gain_over_vote, "+"),
                    f"{m.tokens:.0f}" * (m.tokens > 0),
                ]
                for name, m in methods
            ],
        ),
        _table(
            "Spans, %",
            "SQuAD's measures. A reply is right above if it holds an accepted span.",
            ["Method", "Exact match", "F1"],
            [[name, percent(m.exact_match), percent(m.f1)] for name, m in methods if m.f1],
        ),
        _table(
            "Abstaining, %",
            "NoisyCoconut's rule: answer only when this many paths agree.",
            ["At least", "Coverage", "Right among answered"],
            [
                [f"{n} of {report.k}", percent(s.coverage), percent(s.accuracy)]
                for n, s in report.thresholds.items()
            ],
        ),
        _table(
            "Error by agreement, %",
            "",
            ["Level", "Questions", "Wrong"],
            [[name.replace("_", " "), str(part.rows), _errors(part)] for name, part in report.levels.items()],
        ),
        _table(
            "Confidence",
            "A higher AUROC is better, and a lower area and error. No row is scored by a fit that saw it.",
            ["Score", "AUROC", "Risk-coverage area", "Calibration error"],
            [
                [name, _figure(s.auroc), _figure(s.risk_coverage_area), _figure(s.calibration_error)]
                for name, s in report.scores.items()
            ],
        ),
        _table(
            "Kinds of error, %",
            "Variance: a path was right but was not chosen. Systematic: no path was right.",
            ["Method", "Variance", "Systematic"],
            [
                [n, percent(m.variance_errors), percent(m.systematic_errors)]
                for n, m in methods
                if m.variance_errors
            ],
        ),
        _table(
            "Right by number of paths, %",
            "",
            ["Paths", *report.by_k[report.k]],
            [[str(size), *map(percent, row.values())] for size, row in report.by_k.items()],
        ),
        _table(
            "Other settings, %",
            "Each has paths of its own. Changes are from the main settings.",
            ["Settings", "A path is right", "Change", "The verdict is right", "Change", "AUROC"],
            [
                [
                    name,
                    percent(v.path_accuracy),
                    percent(v.path_gain, "+"),
                    percent(v.accuracy),
                    percent(v.gain, "+"),
                    _figure(v.auroc),
                ]
                for name, v in report.variations.items()
            ],
        ),
    ]
    return [table for table in everything if table.rows]

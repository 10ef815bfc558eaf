"""A report as one HTML file, with no scripts and nothing to fetch."""

import math

import jinja2

from routing_core.evaluation.report import Report
from routing_core.evaluation.tables import summary, tables

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("routing_core.evaluation"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def risk_coverage(report: Report) -> str:
    curves = {name: score.risk_coverage for name, score in report.scores.items()}
    top = math.ceil(max(risk for curve in curves.values() for _, risk in curve) * 4 + 0.01) / 4
    return _templates.get_template("chart.svg").render(
        title="Risk and coverage",
        x="Questions answered",
        y="Answers wrong",
        top=min(top, 1),
        curves=curves,
        dots=False,
    )


def reliability(report: Report) -> str:
    curves = {name: score.reliability for name, score in report.scores.items()}
    return _templates.get_template("chart.svg").render(
        title="Reliability", x="Confidence", y="Answers right", top=1, curves=curves, dots=report.rows
    )


def render(report: Report) -> str:
    charts = [risk_coverage(report), reliability(report)]
    return _templates.get_template("report.html").render(
        report=report, summary=summary(report), tables=tables(report), charts=charts
    )

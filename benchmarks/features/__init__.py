"""Every row of the survey, by name."""

from benchmarks.features import applications, distributions, estimates, fits, measures, tables

_AREAS = {
    "measures": measures.FEATURES,
    "tables and graphs": tables.FEATURES,
    "distributions": distributions.FEATURES,
    "fits": fits.FEATURES,
    "estimates": estimates.FEATURES,
    "explanations": applications.EXPLAIN,
    "alignment": applications.ALIGN,
    "bayes": applications.BAYES,
    "coding": applications.CODING,
    "decisions": applications.DECISION,
}
FEATURES = {f"{area}/{name}": row for area, rows in _AREAS.items() for name, row in rows.items()}

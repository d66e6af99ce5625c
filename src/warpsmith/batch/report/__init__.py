"""One HTML file for a batch or a `solve` run. It needs no network and no other file."""

from warpsmith.batch.report.page import write_report

__all__ = ["write_report"]

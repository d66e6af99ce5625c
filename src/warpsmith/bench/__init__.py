"""The operators beside their peers and the limit.

`run.run_benchmark` gives a `report.Report`, which `table` prints and `chart` draws.
"""

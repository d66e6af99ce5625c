"""The operators beside their baselines and the roofline.

`run.run_benchmark` gives a `report.Report`, which `table` prints and `chart` draws.
"""

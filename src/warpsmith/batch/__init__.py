"""Judges a folder of solutions, on local cards or on Ray, and survives being killed.

summary = run_batch("KernelBench", "runs/model", "results")

programs, pairs         which solution answers which problem
folder, records         what is kept on disk, and when it still holds
schedule                which job goes to which judge, over `local` or `cluster`
scores, kernelbench     the summary, and the files for KernelBench's analysis
report                  the HTML page
"""

from warpsmith.batch.folder import FolderError
from warpsmith.batch.pairs import Selection
from warpsmith.batch.records import Record
from warpsmith.batch.run import Observer, run_batch
from warpsmith.batch.scores import Scores, Summary

__all__ = ["FolderError", "Observer", "Record", "Scores", "Selection", "Summary", "run_batch"]

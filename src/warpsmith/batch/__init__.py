"""Judges a folder of solutions, on local GPUs or on Ray, and survives being killed.

summary = run_batch("KernelBench", "runs/model", "results")

pairs                   which solution answers which problem
folder, records         what is kept on disk, and when it still holds
scores, kernelbench     the summary, and the files for KernelBench's analysis
report                  the HTML page
"""

from warpsmith.batch.records import Record
from warpsmith.batch.run import Observer, run_batch
from warpsmith.batch.scores import Scores, Summary
from warpsmith.common.selection import Selection
from warpsmith.common.storage import FolderError

__all__ = ["FolderError", "Observer", "Record", "Scores", "Selection", "Summary", "run_batch"]

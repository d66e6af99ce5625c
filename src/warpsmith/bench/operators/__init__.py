"""The operators' entries. To benchmark another, subclass `Case` and list it here."""

from warpsmith.bench.operators.edge_mlp import EdgeMlp
from warpsmith.bench.operators.importance_sampling import ImportanceSampling
from warpsmith.bench.operators.l1_normalize import L1Normalize
from warpsmith.bench.operators.language_models import (
    CrossEntropy,
    LinearTokenLogProbs,
    LogSoftmax,
    Softmax,
    TokenLogProbs,
)
from warpsmith.bench.operators.logsumexp import LogSumExp
from warpsmith.bench.operators.mixture_log_prob import MixtureLogProb
from warpsmith.bench.operators.pairwise_readout import PairwiseReadout
from warpsmith.bench.workload import Case

_ENTRIES: tuple[type[Case], ...] = (
    Softmax,
    LogSoftmax,
    CrossEntropy,
    TokenLogProbs,
    LinearTokenLogProbs,
    L1Normalize,
    LogSumExp,
    ImportanceSampling,
    MixtureLogProb,
    PairwiseReadout,
    EdgeMlp,
)
OPERATORS = {entry.operator: entry for entry in _ENTRIES}

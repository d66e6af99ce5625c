"""The problem beside this file, solved by our operator."""

from warpsmith.nn import PairwiseReadout

ModelNew = PairwiseReadout

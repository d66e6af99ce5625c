"""The problem beside this file, solved by our operator."""

from warpsmith.nn import L1Norm

ModelNew = L1Norm

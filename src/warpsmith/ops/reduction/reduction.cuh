// The one header that an operator includes. Its kernels reduce each line, then map its elements.
//
//   per_thread/    a thread for each line
//   registers/     a warp, block or cluster for each line, or two passes over a longer one
//   staged/        the same through shared memory, for lines off 16-byte boundaries
//   cooperative/   a group of blocks for each line, up to the whole GPU
//
// policy.cuh says what the operator supplies, and heuristics.py chooses the family.
#pragma once

#include "cooperative/kernel.cuh"
#include "merge.cuh"
#include "per_thread/kernel.cuh"
#include "registers/kernels.cuh"
#include "staged/kernel.cuh"

// The kernel that reduces and maps lines too long for a block or a cluster.
//
// A group of blocks takes one panel of whole lines after another. The blocks wait for each other's
// sums, so the launch is cooperative. A thread's vectors arrive in batches, through a queue in
// shared memory. While the sums travel, the first batches are held in registers and the last stay
// in the queue. Any between them are dropped, and read again while L2 still has most of them.
#pragma once

#include "sums.cuh"

// The batches of a panel: first the held, then the dropped, and last those kept in the queue.
template <int kHeld, int kQueued>
struct Batches {
  int count;
  int kept = min(count - kHeld, kQueued), first_kept = count - kept, dropped = first_kept - kHeld;

  __device__ bool drop(int batch) const { return batch >= kHeld && batch < first_kept; }

  // The queue takes all of them, then the dropped ones backwards, and then the next panel's.
  template <class Queue, class Source>
  __device__ void push(Queue& queue, int turn, const Source& own, const Source& next) const {
    const int again = turn - count;
    const bool onward = again >= dropped, repeats = again >= 0 && !onward;
    const int batch = onward ? again - dropped : repeats ? first_kept - 1 - again : turn;
    queue.push(onward ? next : own, batch, !repeats && drop(batch));
  }

  // Which batch leaves the queue k-th, once the sums are in.
  __device__ int leaving(int k) const { return k < kept ? first_kept + k : count - 1 - k; }
};

// Unless kRank is 0, the lines are aligned rows, which so many axes tell apart.
template <class Op, int kHeld, int kQueued, bool kShifted, int kRank = 0>
__global__ void __launch_bounds__(kCooperativeBlock, 1)
    cooperative(const LineTensors<Op> tensors,
                const Either<kRank == 0, CooperativeShape<Op>, RowShape<Op, kRank>> shape) {
  using T = Nth<0, typename Op::Inputs>;
  using Queue = LoadQueue<Op, kQueued, kShifted>;
  constexpr int kSteps = Queue::kSteps, kOut = kInputs<Op>;
  const u32 groups = gridDim.x / u32(shape.splits);
  const u32 group = blockIdx.x % groups, split = blockIdx.x / groups;
  const Batches<kHeld, kQueued> batches = {int(shape.batches)};

  Queue queue(shape);
  auto next = Queue::source(tensors, Partition<Op>(shape, group, split));
  NO_UNROLL for (int turn = 0; turn < kQueued; ++turn) queue.push(next, turn, batches.drop(turn));

  NO_UNROLL for (u32 panel = group, epoch = 1; panel < u32(shape.panels);
                 panel += groups, ++epoch) {
    const auto source = next;
    next = Queue::source(tensors, Partition<Op>(shape, panel + groups, split));
    int turn = kQueued;
    const auto refill = [&] { batches.push(queue, turn++, source, next); };

    Either<kRank == 0, ColumnSums<Op>, RowSums<Op>> sums(tensors, shape, panel, split);
    const auto add = [&](StepInputs<Op>(&steps)[kSteps], int batch, int passed) {
      queue.await();
      UNROLL for (int step = 0; step < kSteps; ++step) {
        steps[step] = queue.read(source, step, passed);
      }
      sums.add(steps, batch * kSteps);
    };
    StepInputs<Op> held[kHeld][kSteps];
    UNROLL for (int batch = 0; batch < kHeld; ++batch) {
      add(held[batch], batch, 0);
      UNROLL for (auto& step : held[batch]) step.keep_packed();
      refill();
    }
    NO_UNROLL for (int batch = kHeld; batch < batches.count; ++batch) {
      StepInputs<Op> steps[kSteps];
      add(steps, batch, max(batch - batches.first_kept, 0));
      batches.drop(batch) ? refill() : queue.pass();
    }

    const Partition<Op> share(shape, panel, split);
    const GridReduce<Op> grid(shape, queue.end(), tensors.workspace, group, epoch);
    sums.send(grid, share, split);
    const Trail<T> out = share.writes(operand<kOut>(tensors));
    sums.receive(grid, share, split);

    // The queue goes first, since each batch that leaves it starts a load.
    NO_UNROLL for (int k = 0; k < batches.count - kHeld; ++k) {
      const int first = batches.leaving(k) * kSteps;
      T* to = out.first + first * shape.step[kOut];
      queue.await();
      UNROLL for (int step = 0; step < kSteps; ++step, to += shape.step[kOut]) {
        sums.write(queue.read(source, step), first + step, to, 0, out.left(first + step));
      }
      refill();
    }
    T* to = out.first;
    UNROLL for (int step = 0; step < kHeld * kSteps; ++step, to += shape.step[kOut]) {
      sums.write(held[step / kSteps][step % kSteps], step, to, step ? 0 : out.head, out.left(step));
    }
  }
}

// The kernel that reduces and maps lines too long for a block or a cluster.
//
// A group of blocks takes one panel of whole lines after another. The blocks wait for each other's
// sums, so the launch is cooperative. A thread's vectors arrive in batches, through a queue in
// shared memory. While the sums travel, the first batches are held in registers and the last stay
// in the queue. Any between them are dropped, and read again while L2 still has most of them.
#pragma once

#include "pipeline.cuh"
#include "grid_reduce.cuh"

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

template <class T>
__device__ __noinline__ void store_part(Vec<T> vec, T* to, int begin, int end) {
  UNROLL for (int i = 0; i < Vec<T>::kSize; ++i) {
    if (i >= begin && i < end) to[i] = from_float<T>(vec[i]);
  }
}

// A thread's vectors cross several lines, and it does not know where in them it is.
template <class Op>
struct AnyLine {
  const typename Op::Scalars& scalars;
};

// Maps a vector, and writes it from `begin` up to `end`, which may lie anywhere. Don't clamp that
// to the vector: ptxas 13.0 miscompiles a test of the clamped number for equality.
template <class Op, class T>
__device__ void write(const StepInputs<Op>& vecs, const typename Op::Factor* factors,
                      AnyLine<Op> line, T* to, int begin, int end) {
  const auto results = Vec<T>::of([&](int i) { return Op::apply(factors[i], vecs[i], line)[0]; });
  if (begin == 0 && end >= Vec<T>::kSize) {
    results.store_streaming(to);
  } else if (begin < end) {
    store_part(results, to, begin, end);
  }
}

template <class Op, int kHeld, int kQueued, bool kShifted>
__global__ void __launch_bounds__(kCooperativeBlock, 1)
    cooperative(const LineTensors<Op> tensors, const CooperativeShape<Op> shape) {
  using T = Nth<0, typename Op::Inputs>;
  using State = typename Op::State;
  using Queue = LoadQueue<Op, kQueued, kShifted>;
  static_assert(kPadded<Op>, "the cooperative kernel needs Op::kPadding");
  const AnyLine<Op> any_line = {shape.scalars};
  constexpr int kVecSize = Vec<T>::kSize, kSteps = Queue::kSteps, kOut = kInputs<Op>;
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

    State states[kVecSize] = {};
    const auto add = [&](StepInputs<Op>(&steps)[kSteps], int passed) {
      queue.await();
      UNROLL for (int step = 0; step < kSteps; ++step) {
        steps[step] = queue.read(source, step, passed);
      }
      UNROLL for (int i = 0; i < kVecSize; ++i) {
        const auto each = [&](auto visit) { UNROLL for (const auto& step : steps) visit(step[i]); };
        Op::add(states[i], each, any_line);
      }
    };
    StepInputs<Op> held[kHeld][kSteps];
    UNROLL for (int batch = 0; batch < kHeld; ++batch) {
      add(held[batch], 0);
      UNROLL for (auto& step : held[batch]) step.keep_packed();
      refill();
    }
    NO_UNROLL for (int batch = kHeld; batch < batches.count; ++batch) {
      StepInputs<Op> steps[kSteps];
      add(steps, max(batch - batches.first_kept, 0));
      batches.drop(batch) ? refill() : queue.pass();
    }

    const Partition<Op> share(shape, panel, split);
    const GridReduce<Op> sums(shape, queue.end(), tensors.workspace, group, epoch);
    sums.send(states, share, split);
    const Trail<T> out = share.writes(operand<kOut>(tensors));
    int line = share.line();
    sums.receive(split);
    typename Op::Factor factors[kVecSize];
    UNROLL for (int i = 0; i < kVecSize; ++i) {
      factors[i] = Op::finish(sums.state(line), any_line);
      line = line + 1 < int(shape.lines) ? line + 1 : 0;
    }
    __syncthreads();

    // The queue goes first, since each batch that leaves it starts a load.
    NO_UNROLL for (int k = 0; k < batches.count - kHeld; ++k) {
      const int first = batches.leaving(k) * kSteps;
      T* to = out.first + first * shape.step[kOut];
      queue.await();
      UNROLL for (int step = 0; step < kSteps; ++step, to += shape.step[kOut]) {
        write(queue.read(source, step), factors, any_line, to, 0, out.left(first + step));
      }
      refill();
    }
    T* to = out.first;
    UNROLL for (int step = 0; step < kHeld * kSteps; ++step, to += shape.step[kOut]) {
      write(held[step / kSteps][step % kSteps], factors, any_line, to, step ? 0 : out.head,
            out.left(step));
    }
  }
}

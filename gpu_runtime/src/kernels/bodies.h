// What the threads of each GPU kernel do. nvcc compiles these for hardware (kernels.cu) and the
// simulator calls them per block, so both run the same code.
//
// A body runs once for each block of kBlockThreads, and reaches memory only through its `Block`:
//   int64_t index() const;          this block's number in the grid
//   void Threads(function) const;   calls function(int thread) for each thread
//   void Barrier() const;           between two of those
//   Bytes16* shared() const;        kSharedBytes of the block's own
//   T Load(const T*) const;  and  void Store(T*, T) const;
#ifndef GANGWAY_GPU_RUNTIME_SRC_KERNELS_BODIES_H_
#define GANGWAY_GPU_RUNTIME_SRC_KERNELS_BODIES_H_

#include "elementwise.h"
#include "gather.h"
#include "transpose.h"

// Calls X(symbol, body) for every kernel. Each takes its body's `Args` as its one parameter.
#define GW_FOR_EACH_KERNEL(X)                                           \
  X(gw_add_f32, gangway::kernels::Elementwise<gangway::kernels::Add>)   \
  X(gw_mul_f32, gangway::kernels::Elementwise<gangway::kernels::Mul>)   \
  X(gw_relu_f32, gangway::kernels::Elementwise<gangway::kernels::Relu>) \
  GW_FOR_EACH_UNIT(X, gw_gather, gangway::kernels::Gather)              \
  GW_FOR_EACH_UNIT(X, gw_transpose, gangway::kernels::Transpose)

// NOLINTBEGIN(bugprone-macro-parentheses): `Body` is a template.
#define GW_FOR_EACH_UNIT(X, symbol, Body) \
  X(symbol##_1, Body<uint8_t>)            \
  X(symbol##_2, Body<uint16_t>)           \
  X(symbol##_4, Body<uint32_t>)           \
  X(symbol##_8, Body<uint64_t>)           \
  X(symbol##_16, Body<gangway::kernels::Bytes16>)
// NOLINTEND(bugprone-macro-parentheses)

#endif  // GANGWAY_GPU_RUNTIME_SRC_KERNELS_BODIES_H_

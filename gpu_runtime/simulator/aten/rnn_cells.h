// CPU kernels for the fused cells that nn.LSTM and nn.GRU call on a GPU, and that only CUDA has.
#ifndef GANGWAY_GPU_RUNTIME_SIMULATOR_ATEN_RNN_CELLS_H_
#define GANGWAY_GPU_RUNTIME_SIMULATOR_ATEN_RNN_CELLS_H_

#include <torch/library.h>

namespace gangway::stand_in {

// Their workspaces are empty: those are for the backward ops, which are not simulated.
void AddRnnCells(torch::Library& library);

}  // namespace gangway::stand_in

#endif  // GANGWAY_GPU_RUNTIME_SIMULATOR_ATEN_RNN_CELLS_H_

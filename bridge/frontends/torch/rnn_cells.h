// The fused cells that PyTorch's LSTM and GRU call on any accelerator, and that have no CPU kernel,
// as other ops. The simulator's stand-in for the CUDA kernels uses them too.
#ifndef GANGWAY_BRIDGE_FRONTENDS_TORCH_RNN_CELLS_H_
#define GANGWAY_BRIDGE_FRONTENDS_TORCH_RNN_CELLS_H_

#include <torch/library.h>

namespace gangway::pytorch {

// Their workspaces are empty: those are for the fused backward ops.
void AddRnnCells(torch::Library& library);

}  // namespace gangway::pytorch

#endif  // GANGWAY_BRIDGE_FRONTENDS_TORCH_RNN_CELLS_H_

#include "rnn_cells.h"

#include <ATen/core/Tensor.h>

namespace gangway::pytorch {
namespace {

using Bias = std::optional<at::Tensor>;

std::vector<at::Tensor> Gates(const at::Tensor& all, const Bias& bias, int64_t count) {
  return (bias && bias->defined() ? all.add(*bias) : all).chunk(count, 1);
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> LstmCell(const at::Tensor& from_input,
                                                        const at::Tensor& from_hidden,
                                                        const at::Tensor& cell,
                                                        const Bias& input_bias,
                                                        const Bias& hidden_bias) {
  const auto x = Gates(from_input, input_bias, 4);
  const auto h = Gates(from_hidden, hidden_bias, 4);
  const auto gate = [&](int i) { return x[i].add(h[i]); };
  const at::Tensor next = gate(1).sigmoid().mul(cell).add(gate(0).sigmoid().mul(gate(2).tanh()));
  return {gate(3).sigmoid().mul(next.tanh()), next, cell.new_empty(0)};
}

std::tuple<at::Tensor, at::Tensor> GruCell(const at::Tensor& from_input,
                                           const at::Tensor& from_hidden, const at::Tensor& hidden,
                                           const Bias& input_bias, const Bias& hidden_bias) {
  const auto x = Gates(from_input, input_bias, 3);
  const auto h = Gates(from_hidden, hidden_bias, 3);
  const at::Tensor fresh = x[2].add(x[0].add(h[0]).sigmoid().mul(h[2])).tanh();
  return {fresh.lerp(hidden, x[1].add(h[1]).sigmoid()), hidden.new_empty(0)};
}

}  // namespace

void AddRnnCells(torch::Library& library) {
  library.impl("_thnn_fused_lstm_cell", &LstmCell);
  library.impl("_thnn_fused_gru_cell", &GruCell);
}

}  // namespace gangway::pytorch

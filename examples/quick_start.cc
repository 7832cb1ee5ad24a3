// Borrows a matrix product from TensorFlow and a softmax from PyTorch, on the same memory.
#include "gangway/elements.h"
#include "gangway/runtime.h"
#include "support.h"

int main() {
  setenv("TF_CPP_MIN_LOG_LEVEL", "3", 0);
  auto runtime = OrExit(gangway::Runtime::Create());
  OrExit(runtime->LoadPlugin("tensorflow"));
  OrExit(runtime->LoadPlugin("torch"));

  gangway::TensorHandle x = gangway::DenseHostTensor::FromValues<float>({2, 2}, {1, -1, 0, 2});
  x = runtime->Execute("tf.MatMul", {x, x})[0];          // TensorFlow
  x = runtime->Execute("tf.Relu", {x})[0];               // Gangway's own kernel
  x = runtime->Execute("aten::softmax.int", {x, 1})[0];  // PyTorch

  std::cout << ToString(OrExit(runtime->Get(x, "dense_host"))) << '\n';
  std::cout << runtime->report().ToTable();
}

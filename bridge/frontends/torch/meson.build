# These are linked into PyTorch's plugin, whose guards and handles they use.
torch_front_end_sources = files(
  'device.cc',
  'device_autocast.cc',
  'device_fallback.cc',
  'device_hooks.cc',
  'device_memory.cc',
  'device_ops.cc',
  'entry.cc',
  'gpu_call.cc',
  'intercepted_call.cc',
  'interception.cc',
  'keys.cc',
  'rnn_cells.cc',
  'shown_values.cc',
)

# These are linked into PyTorch's plugin, whose guards and handles they use.
torch_front_end_sources = files(
  'entry.cc',
  'gpu_call.cc',
  'intercepted_call.cc',
  'interception.cc',
  'keys.cc',
  'shown_values.cc',
)

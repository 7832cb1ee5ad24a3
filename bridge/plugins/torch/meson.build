# PyTorch has no pkg-config file, and its CMake package wants a CUDA toolkit of its own. So it is
# found through the compiler's search paths: set CPPFLAGS and LDFLAGS for one that is elsewhere.
torch_libraries = []
have_torch = true
foreach library : ['c10', 'torch_cpu', 'torch']
  torch_libraries += cxx.find_library(
    library,
    has_headers: 'ATen/core/dispatch/Dispatcher.h',
    required: get_option('torch'),
  )
  have_torch = have_torch and torch_libraries[-1].found()
endforeach
if not have_torch
  subdir_done()
endif

# Nothing refers to libtorch itself, but in a CUDA build it is what loads the CUDA kernels.
torch = declare_dependency(link_args: '-Wl,--no-as-needed', dependencies: torch_libraries)

modules += shared_module(
  'gangway_torch',
  'error.cc',
  'execute.cc',
  'gpus.cc',
  'guards.cc',
  'op.cc',
  'parts.cc',
  'plugin.cc',
  'storage.cc',
  'tensors.cc',
  'thread_state.cc',
  'types.cc',
  'unboxed.cc',
  'values.cc',
  'wrappers.cc',
  cpp_args: [compact_code, '-DAT_PER_OPERATOR_HEADERS'],  # Or ATen's headers declare every op.
  link_args: no_undefined,
  dependencies: [plugin_abi, torch, threads, dl],
  gnu_symbol_visibility: 'inlineshidden',
  # ATen's headers take far longer to compile than these files do, so parse them once.
  override_options: ['unity=on', 'unity_size=100'],
  install: true,
  install_dir: module_dir,
)

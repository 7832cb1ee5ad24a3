# PyTorch has no pkg-config file, and its CMake package wants a CUDA toolkit of its own. So it is
# found in the folder that the option torch_dir names, or else through the compiler's search paths.
torch_dir = get_option('torch_dir')
torch_headers = []
torch_library_dirs = []
if torch_dir != ''
  if not fs.exists(torch_dir / 'include/torch/headeronly/version.h')
    error(
      torch_dir,
      'lacks the headers of PyTorch 2.10 or later. Set torch_dir to the folder of the torch',
      'package, or for conda\'s PyTorch to that of its environment.',
    )
  endif
  # As system headers they would come after another PyTorch's. As ordinary ones they warn.
  torch_headers = ['-I' + torch_dir / 'include', '-w']
  torch_library_dirs = [torch_dir / 'lib']
endif

torch_libraries = []
have_torch = true
foreach library : ['c10', 'torch_cpu', 'torch', 'shm']
  torch_libraries += cxx.find_library(
    library,
    dirs: torch_library_dirs,
    has_headers: 'torch/headeronly/version.h',
    header_args: torch_headers,
    required: get_option('torch'),
  )
  have_torch = have_torch and torch_libraries[-1].found()
endforeach
if not have_torch
  subdir_done()
endif

# Nothing refers to libtorch itself, but in a CUDA build it is what loads the CUDA kernels.
torch = declare_dependency(
  compile_args: torch_headers,
  link_args: '-Wl,--no-as-needed',
  dependencies: torch_libraries,
)
torch_version = []
foreach part : ['MAJOR', 'MINOR']
  torch_version += cxx.get_define(
    'TORCH_VERSION_' + part,
    prefix: '#include <torch/headeronly/version.h>',
    dependencies: torch,
  )
endforeach
torch_version = '.'.join(torch_version)

modules += shared_module(
  'gangway_torch',
  'loader.cc',
  link_args: no_undefined,
  dependencies: [plugin_abi, torch, dl],
  gnu_symbol_visibility: 'inlineshidden',
  install: true,
  install_dir: module_dir,
  install_rpath: ':'.join(torch_library_dirs),
)

modules += shared_module(
  'gangway_aten',
  'describe.cc',
  'destinations.cc',
  'error.cc',
  'execute.cc',
  'gpus.cc',
  'guards.cc',
  'op.cc',
  'parts.cc',
  'pins.cc',
  'plugin.cc',
  'random_state.cc',
  'storage.cc',
  'tensor_facts.cc',
  'tensors.cc',
  'thread_state.cc',
  'types.cc',
  'values.cc',
  'wrappers.cc',
  torch_front_end_sources,
  name_prefix: '',  # It is no plugin by itself.
  include_directories: root_include,
  cpp_args: [compact_code, '-DAT_PER_OPERATOR_HEADERS'],  # Or ATen's headers declare every op.
  link_args: no_undefined,
  dependencies: [plugin_abi, torch, threads, dl],
  gnu_symbol_visibility: 'inlineshidden',
  # ATen's headers take far longer to compile than these files do, so parse them once.
  override_options: unity,
  cpp_pch: precompiled['torch'],
  install: true,
  install_dir: module_dir,
  install_rpath: ':'.join(torch_library_dirs),
)

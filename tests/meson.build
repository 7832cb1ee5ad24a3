catch2 = dependency(
  'catch2',
  include_type: 'system',
  required: get_option('tests'),
  default_options: {'tests': false, 'unity': 'off', 'werror': false},
)
if not catch2.found()
  subdir_done()
endif

# Tests spend their time in the library, so optimising them would only slow the build.
test_options = {'optimization': '0'}
catch2 = declare_dependency(
  link_with: static_library('test_main', 'support/main.cc', dependencies: catch2, override_options: test_options),
  dependencies: catch2,
)
support_deps = [gangway, catch2]
support = declare_dependency(
  link_with: static_library(
    'support',
    'support/checks.cc',
    'support/runtimes.cc',
    include_directories: root_include,
    dependencies: support_deps,
    override_options: test_options,
  ),
  include_directories: root_include,
  dependencies: support_deps,
)

subdir('host_runtime')
subdir('registry')
subdir('gpu_runtime')
subdir('bridge')
subdir('tools')
subdir('examples')
subdir('python')
subdir('fuzz')
subdir('faults')
subdir('soak')
subdir('install')

# What the folders above leave out when this build lacks something. Each shows as a skipped test.
have_frameworks = have_tensorflow and have_torch
foreach name, need : {
  'gpu_runtime': [have_cuda, 'CUDA'],
  'bridge/core': [have_reference, 'the reference plugin'],
  'bridge/core on GPUs, faults, fuzz, soak, tools': [have_cuda and have_reference, 'CUDA and the reference plugin'],
  'bridge/tensorflow, and its conformance': [have_tensorflow, 'TensorFlow'],
  'bridge/tensorflow_device': [is_variable('tensorflow_device'), 'CUDA and TensorFlow\'s Python package'],
  'bridge/torch, and its conformance': [have_torch, 'PyTorch'],
  'both frameworks at once': [have_frameworks, 'TensorFlow and PyTorch'],
  'conformance_onnx': [have_onnx, 'ONNX Runtime'],
  'python': [have_python and have_frameworks and have_onnx, 'Python, TensorFlow, PyTorch and ONNX Runtime'],
  'ggml': [is_variable('ggml_kernels'), 'the examples, and ggml'],
  'opencl': [is_variable('opencl_library'), 'the examples, and OpenCL'],
  'examples': [is_variable('image_pipeline') and is_variable('embed'), 'the examples, and what they use'],
  'tools': [is_variable('stranger'), 'pytest, and a build without sanitizers'],
  'install': [is_variable('install_tests') and 'prefix' in install_tests, './dev\'s toolchain, every feature, and a build without sanitizers'],
  'faults': [is_variable('faults_test'), 'a build without ThreadSanitizer'],
}
  if not need[0]
    test(name, find_program('sh'), args: ['-c', 'echo "skipped: needs $0"; exit 77', need[1]], suite: 'skipped')
  endif
endforeach

if not get_option('examples').allowed()
  subdir_done()
endif

checked_conversion = executable(
  'checked_conversion',
  'checked_conversion.cc',
  dependencies: gangway,
  override_options: {'optimization': '0'},
)

if have_cuda and have_tensorflow
  sparse_tensor = executable('sparse_tensor', 'sparse_tensor.cc', dependencies: gangway)
endif

if have_tensorflow and have_torch
  quick_start = executable('quick_start', 'quick_start.cc', dependencies: gangway)
endif

if have_cuda and have_tensorflow and have_reference
  image_pipeline = executable('image_pipeline', 'image_pipeline.cc', dependencies: gangway)
  demo_modules = []
  foreach module : modules
    if module.name() != 'gangway_torch'
      demo_modules += module
    endif
  endforeach
  alias_target('demo', image_pipeline, demo_modules)
endif

if have_cuda and have_tensorflow and have_torch
  embed = executable(
    'embed_engine',
    'embed/main.cc',
    dependencies: [gangway, simulator, cuda_headers],
    override_options: {'optimization': '0'},
  )
endif

if have_torch
  torch_dispatch_example = executable(
    'torch_dispatch',
    'torch_dispatch.cc',
    cpp_args: '-DAT_PER_OPERATOR_HEADERS',
    dependencies: [gangway, torch],
    override_options: {'optimization': '0'},
  )
  torch_device_example = executable(
    'torch_device',
    'torch_device.cc',
    cpp_args: '-DAT_PER_OPERATOR_HEADERS',
    dependencies: [gangway, torch],
    override_options: {'optimization': '0'},
  )
endif

if have_onnx
  onnx_example = executable('onnx_op', 'onnx_op.c', dependencies: gangway)
endif

shared_module('npu', 'npu.c', c_args: '-Wno-unused-parameter', dependencies: plugin_abi)

subdir('ggml')
subdir('opencl')

public_includes += include_directories('include')
install_subdir('include/gangway', install_dir: get_option('includedir'))

sources += files(
  'src/added/added_devices.cc',
  'src/added/device_tensor.cc',
  'src/added/mirroring.cc',
  'src/gpu_tensor.cc',
  'src/poller.cc',
)
if have_cuda
  private_deps += cuda_headers
  kernel_images = [
    custom_target(input: custom_target(input: 'src/kernels/kernels.cu', kwargs: fatbin), kwargs: embed_fatbin),
    custom_target(input: custom_target(input: 'src/kernels/kernels.cu', kwargs: ptx), kwargs: embed_ptx),
  ]
  generated_headers += kernel_images
  sources += kernel_images
  sources += files(
    'src/conversions.cc',
    'src/copy_launch.cc',
    'src/cuda_allocator.cc',
    'src/cuda_context.cc',
    'src/cuda_gpu.cc',
    'src/cuda_stream.cc',
    'src/device_fence.cc',
    'src/driver.cc',
    'src/kernel_module.cc',
    'src/staging.cc',
  )
else
  sources += files('src/no_cuda.cc')
endif

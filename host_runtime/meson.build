public_includes += include_directories('include')
install_subdir('include/gangway', install_dir: get_option('includedir'))

sources += files(
  'src/async/async.cc',
  'src/async/failure.cc',
  'src/async/handle_state.cc',
  'src/async/ordering.cc',
  'src/async/running_task.cc',
  'src/async/tensor_handle.cc',
  'src/async/work_queue.cc',
  'src/base/block_cache.cc',
  'src/base/device.cc',
  'src/base/fork.cc',
  'src/base/shards.cc',
  'src/base/shared_library.cc',
  'src/base/spin_lock.cc',
  'src/base/trace.cc',
  'src/kernels/copy_plan.cc',
  'src/kernels/elementwise.cc',
  'src/kernels/parallel.cc',
  'src/kernels/strided_copy.cc',
  'src/memory/allocation.cc',
  'src/memory/allocator.cc',
  'src/memory/buffer.cc',
  'src/memory/stream.cc',
  'src/memory/write_counters.cc',
  'src/tensor/any_tensor.cc',
  'src/tensor/dense_tensor.cc',
  'src/tensor/dtype.cc',
  'src/tensor/elements.cc',
  'src/tensor/layout.cc',
  'src/tensor/string_tensor.cc',
  'src/tensor/views.cc',
)

# Highway compiles this file once for each instruction set, so it stays out of the library's one
# translation unit. Unoptimised, every vector operation would be a call.
highway = dependency('libhwy', version: '>=1.0.3', include_type: 'system')
vector_kernels = declare_dependency(
  link_with: static_library(
    'vector_kernels',
    'src/kernels/vector_kernels.cc',
    include_directories: root_include,
    # Before 1.1, SSSE3 is the least that it has.
    cpp_args: highway.version().version_compare('<1.1') ? '-DHWY_WANT_SSSE3' : [],
    dependencies: highway.partial_dependency(compile_args: true, includes: true),
    gnu_symbol_visibility: 'hidden',
    override_options: {'optimization': '2', 'unity': 'off'},
  ),
)
private_deps += vector_kernels

public_includes += include_directories('include')
install_subdir('include/gangway', install_dir: get_option('includedir'))

sources += files(
  'src/allocation.cc',
  'src/allocator.cc',
  'src/any_tensor.cc',
  'src/async.cc',
  'src/block_cache.cc',
  'src/buffer.cc',
  'src/copy_plan.cc',
  'src/dense_tensor.cc',
  'src/dtype.cc',
  'src/elements.cc',
  'src/elementwise.cc',
  'src/failure.cc',
  'src/fork.cc',
  'src/handle_state.cc',
  'src/layout.cc',
  'src/ordering.cc',
  'src/parallel.cc',
  'src/running_task.cc',
  'src/shards.cc',
  'src/shared_library.cc',
  'src/spin_lock.cc',
  'src/stream.cc',
  'src/strided_copy.cc',
  'src/string_tensor.cc',
  'src/tensor_handle.cc',
  'src/trace.cc',
  'src/views.cc',
  'src/work_queue.cc',
  'src/write_counters.cc',
)

# Highway compiles this file once for each instruction set, so it stays out of the library's one
# translation unit. Unoptimised, every vector operation would be a call.
highway = dependency('libhwy', version: '>=1.4', include_type: 'system')
vector_kernels = declare_dependency(
  link_with: static_library(
    'vector_kernels',
    'src/vector_kernels.cc',
    include_directories: root_include,
    dependencies: highway.partial_dependency(compile_args: true, includes: true),
    gnu_symbol_visibility: 'hidden',
    override_options: {'optimization': '2', 'unity': 'off'},
  ),
)
private_deps += vector_kernels

public_includes += include_directories('include')
install_subdir('include/gangway', install_dir: get_option('includedir'))

sources += files(
  'src/allocation.cc',
  'src/allocator.cc',
  'src/any_tensor.cc',
  'src/async.cc',
  'src/block_cache.cc',
  'src/buffer.cc',
  'src/dense_tensor.cc',
  'src/dtype.cc',
  'src/elements.cc',
  'src/elementwise.cc',
  'src/handle_state.cc',
  'src/layout.cc',
  'src/ordering.cc',
  'src/shared_library.cc',
  'src/spin_lock.cc',
  'src/stream.cc',
  'src/strided_copy.cc',
  'src/string_tensor.cc',
  'src/tensor_handle.cc',
  'src/views.cc',
  'src/work_queue.cc',
)

if not have_reference
  subdir_done()
endif

core_sources = files(
  'added_device_test.cc',
  'back_pressure_test.cc',
  'bind_test.cc',
  'capture_test.cc',
  'dispatch_test.cc',
  'dlpack_test.cc',
  'embedding_test.cc',
  'exit_test.cc',
  'failed_writes_test.cc',
  'fork_test.cc',
  'own_types_test.cc',
  'trace_test.cc',
  'user_memory_test.cc',
  'waiting_test.cc',
)
if have_cuda
  core_sources += files('devices_test.cc', 'gpu_scheduling_test.cc', 'manual_test.cc', 'variable_test.cc')
endif
core_sources += files('inventory_test.cc')
if have_cuda
  core_sources += files('conversion_check_test.cc')
endif
core_test = executable(
  'core_test',
  core_sources,
  cpp_args: '-DSTORED_CAPTURE="@0@"'.format(meson.current_source_dir() / 'capture_v1'),
  dependencies: [have_cuda ? gpu_support : support, llvm_support],
  override_options: test_options,
)
test('bridge', core_test, suite: 'bridge', depends: modules, timeout: 300)
if have_tensorflow
  test('exit', core_test, args: '[exit]', suite: 'bridge', depends: modules, timeout: 300)
endif
if have_cuda and have_tensorflow and have_torch
  test('framework_conversions', core_test, args: '[frameworks]', suite: 'bridge', depends: modules)
endif

c_api_test = executable('c_api_test', 'c_api_test.c', c_args: '-pedantic', dependencies: [gangway, dl])
kernel_abi_test = executable('kernel_abi_test', 'kernel_abi_test.c', c_args: '-pedantic', dependencies: gangway)
test('kernel_abi', kernel_abi_test, suite: 'bridge', depends: modules)
# For each plugin, an addition that has no native kernel.
additions = {'reference': 'ref.Add', 'tensorflow': 'tf.Add', 'torch': 'aten::_add_relu.Tensor'}
foreach module : modules
  plugin = module.name().replace('gangway_', '')
  if plugin in additions and (plugin != 'tensorflow' or have_tensorflow)
    test('c_api_' + plugin, c_api_test, args: [module, additions[plugin]], suite: 'bridge', timeout: 300)
  endif
endforeach

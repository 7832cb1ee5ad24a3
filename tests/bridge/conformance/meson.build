conformance = executable(
  'conformance_test',
  'abi_test.cc',
  'runtime_test.cc',
  'subject.cc',
  dependencies: [support, dl],
  override_options: test_options + {'unity': 'on', 'unity_size': 100},
)

plugins = {'reference': have_reference, 'tensorflow': have_tensorflow, 'torch': have_torch}
foreach plugin, have_plugin : plugins
  if not have_plugin
    continue
  endif
  env = {'GANGWAY_CONFORMANCE_PLUGIN': module_links / f'libgangway_@plugin@.so'}
  if have_cuda
    env += {'GANGWAY_CUDA_DRIVER': 'simulated'}
  endif
  test(
    'conformance_' + plugin,
    conformance,
    env: env,
    suite: 'conformance',
    depends: modules,
    timeout: 300,
  )
endforeach

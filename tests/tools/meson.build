frameworks = []
plugins = {'onnx': have_onnx, 'reference': have_reference, 'tensorflow': have_tensorflow, 'torch': have_torch}
foreach plugin, have_plugin : plugins
  if not have_plugin
    continue
  endif
  if plugin not in ['onnx', 'reference']
    frameworks += plugin
  endif
  test(
    'conformance_' + plugin,
    gangway_command,
    args: ['check', plugin, '--driver', have_cuda ? 'simulated' : 'none'],
    suite: 'conformance',
    depends: modules,
    timeout: 300,
  )
endforeach

test(
  'conformance_skeleton',
  gangway_command,
  args: [
    ['check', skeleton, '--identity', 'my.Identity', '--add', 'my.Add', '--stateful', 'none'],
    ['--driver', have_cuda ? 'simulated' : 'none'],
  ],
  suite: 'conformance',
  depends: modules,
  timeout: 300,
)

if is_variable('checked_conversion')
  test('checked_conversion', checked_conversion, suite: 'examples')
endif

# The flawed plugins leak and crash on purpose, which a sanitizer would report first.
if not (have_cuda and have_reference) or get_option('b_sanitize') != 'none'
  subdir_done()
endif
python3 = import('python').find_installation('python3', modules: ['pytest'], required: false)
if not python3.found()
  warning('python3 has no pytest, so the gangway command will not be tested')
  subdir_done()
endif

stranger = shared_module(
  'gangway_stranger',
  'stranger_plugin.cc',
  include_directories: root_include,
  dependencies: [plugin_abi, cuda_headers, dl],
  override_options: test_options,
)
test(
  'command',
  python3,
  args: ['-m', 'pytest', '-q', files('command_test.py', 'layers_test.py')],
  env: {
    'GANGWAY_TEST_COMMAND': gangway_command.full_path(),
    'GANGWAY_TEST_FRAMEWORKS': ' '.join(frameworks),
    'GANGWAY_TEST_REFERENCE': module_links / 'libgangway_reference.so',
    'GANGWAY_TEST_STRANGER': stranger.full_path(),
    'GANGWAY_TEST_VARIANT': meson.project_build_root() / 'tests/gpu_runtime/libgangway_variant.so',
  },
  suite: 'tools',
  depends: [gangway_command, stranger, gpu_test_modules],
  timeout: 600,
)

if have_reference
  abi_v1 = shared_module(
    'gangway_abi_v1',
    'abi_v1/plugin.c',
    include_directories: 'abi_v1',
    dependencies: dlpack,
    override_options: test_options,
  )
  test('abi_v1', c_api_test, args: [abi_v1, 'v1.Add'], suite: 'install')
endif

# The rest is about the files that a user gets, so once is enough.
if get_option('b_sanitize') not in ['', 'none'] or abseil[0].type_name() == 'internal'
  subdir_done()
endif

install_environment = {
  'GANGWAY_TEST_BUILD': meson.project_build_root(),
  'CC': ' '.join(meson.get_compiler('c').cmd_array()),
  'CXX': ' '.join(cxx.cmd_array()),
}
install_tests = {'interface': files('interface_test.py')}
if have_cuda and have_reference and have_tensorflow and have_torch and have_python and cxx.cmd_array()[-1].contains('conda')
  install_tests += {'prefix': files('prefix_test.py')}
endif
foreach name, sources : install_tests
  test(
    name,
    find_program('python3'),
    args: ['-m', 'pytest', '-q', sources],
    env: install_environment,
    suite: 'install',
    depends: installed,
    timeout: 300,
  )
endforeach

if not have_torch
  subdir_done()
endif

# The only test code that includes ATen.
plain_aten = static_library(
  'plain_aten',
  'aten.cc',
  include_directories: root_include,
  cpp_args: '-DAT_PER_OPERATOR_HEADERS',
  dependencies: [gangway, torch],
  override_options: test_options,
)

torch_test_sources = files(
  'memory_test.cc',
  'mutation_test.cc',
  'opaque_test.cc',
  'ops_test.cc',
  'ordering_test.cc',
  'porting_test.cc',
  'program.cc',
  'programs_test.cc',
  'reuse_test.cc',
)
torch_test_deps = [support, torch]
if have_cuda and have_reference
  torch_test_sources += files('devices_test.cc')
  torch_test_deps += simulator
endif
if have_tensorflow
  torch_test_sources += files('tensorflow_test.cc')
endif

torch_test = executable(
  'torch_test',
  torch_test_sources,
  cpp_args: [
    f'-DHAVE_CUDA=@have_cuda@',
    f'-DHAVE_REFERENCE=@have_reference@',
    f'-DHAVE_TENSORFLOW=@have_tensorflow@',
  ],
  link_with: plain_aten,
  dependencies: torch_test_deps,
  override_options: test_options + {'unity': 'on', 'unity_size': 100},
)
test('torch', torch_test, suite: 'torch', depends: modules, timeout: 300)

if have_tensorflow
  load_order_test = executable(
    'load_order_test',
    'load_order_test.cc',
    dependencies: [support, dl],
    override_options: test_options,
  )
  foreach order : ['tensorflow_first', 'torch_first']
    test(order, load_order_test, args: f'[@order@]', suite: 'torch', depends: modules, timeout: 300)
  endforeach
endif

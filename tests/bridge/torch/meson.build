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

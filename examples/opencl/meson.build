opencl = dependency('OpenCL', include_type: 'system', required: get_option('examples'))
if opencl.found()
  opencl_library = shared_module(
    'gangway_opencl',
    'opencl.c',
    c_args: '-Wno-unused-parameter',
    link_args: no_undefined,
    dependencies: [plugin_abi, opencl, threads],
    gnu_symbol_visibility: 'hidden',
  )
endif

# The plugin needs only ONNX Runtime's C header. A release has that at the top of its include folder,
# and an installation has it further down.
onnx_header = ''
foreach folder : get_option('onnx').allowed() ? ['', 'onnxruntime/', 'onnxruntime/core/session/'] : []
  if cxx.has_header(folder + 'onnxruntime_c_api.h')
    onnx_header = folder + 'onnxruntime_c_api.h'
  endif
endforeach
have_onnx = get_option('onnx').require(onnx_header != '', error_message: 'it needs onnxruntime_c_api.h').allowed()
if have_onnx
  onnx_api = declare_dependency(compile_args: '-DGANGWAY_ONNX_HEADER="@0@"'.format(onnx_header))
  modules += shared_module(
    'gangway_onnx',
    'allocator.cc',
    'attributes.cc',
    'binding.cc',
    'catalog.cc',
    'execute.cc',
    'library.cc',
    'plugin.cc',
    'sessions.cc',
    'values.cc',
    cpp_args: compact_code,
    dependencies: [plugin_abi, onnx_api, dl, threads],
    gnu_symbol_visibility: 'inlineshidden',
    link_args: [no_undefined, '-Wl,--version-script=' + plugin_exports],
    link_depends: plugin_exports,
    install: true,
    install_dir: module_dir,
  )
endif

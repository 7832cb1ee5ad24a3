# ggml comes with llama.cpp. The library needs only Gangway's headers.
ggml = []
foreach library : ['ggml-base', 'ggml-cpu']
  ggml += meson.get_compiler('c').find_library(library, has_headers: 'ggml.h', required: get_option('examples'))
endforeach
if ggml[0].found() and ggml[1].found()
  ggml_kernels = shared_module(
    'gangway_ggml',
    'kernels.c',
    c_args: '-Wno-unused-parameter',
    link_args: no_undefined,
    dependencies: [plugin_abi, ggml],
    gnu_symbol_visibility: 'hidden',
  )
endif

# Meson applies b_lundef to libraries only. Clang's sanitizers need it off.
no_undefined = get_option('b_lundef') ? ['-Wl,--no-undefined'] : []

plugin_exports = meson.current_source_dir() / 'exports.map'
subdir('onnx')
subdir('reference')
subdir('tensorflow')
subdir('torch')

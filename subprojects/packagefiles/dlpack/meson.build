project('dlpack', version: '1.3', license: 'Apache-2.0')

dlpack_dep = declare_dependency(include_directories: 'include')
# Gangway's installed headers include it.
dlpack_header = meson.current_source_dir() / 'include/dlpack/dlpack.h'
install_headers(dlpack_header, subdir: 'dlpack')

# A project that uses an installed Gangway. The tests copy examples/quick_start.cc beside it.
cmake_minimum_required(VERSION 3.20)
project(consumer CXX)

find_package(gangway 0.1 REQUIRED)
add_executable(quick_start quick_start.cc)
target_link_libraries(quick_start PRIVATE gangway::gangway)

# A C project that uses an installed Gangway.
cmake_minimum_required(VERSION 3.20)
project(consumer C)

find_package(gangway-c 0.1 REQUIRED)
add_executable(program ../../bridge/core/c_api_test.c)
target_link_libraries(program PRIVATE gangway::gangway-c ${CMAKE_DL_LIBS})

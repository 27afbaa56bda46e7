cmake_minimum_required(VERSION 3.16)
project(hello C)

find_package(ucx 1.13 REQUIRED)
add_executable(hello ../../compat/tests/c/hello.c)
target_link_libraries(hello ucx::ucp)

# How a plugin's project uses an installed Polyrail. The `build-files` suite builds it.
cmake_minimum_required(VERSION 3.15)
project(consumer C)
find_package(Polyrail 0.1 REQUIRED)
add_library(consumer MODULE consumer.c)
target_link_libraries(consumer PRIVATE Polyrail::plugin)
install(TARGETS consumer DESTINATION "${Polyrail_PLUGIN_DIR}")

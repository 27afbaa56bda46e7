# Defines the targets ucx::ucp, ucx::ucs, ucx::ucm and ucx::uct as Polyrail's libraries.
get_filename_component(_ucx_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
set(UCX_INCLUDE_DIRS "${_ucx_prefix}/include")
set(UCX_LIBRARIES "${_ucx_prefix}/lib")

foreach(_ucx_name ucp ucs ucm uct)
  if(NOT TARGET ucx::${_ucx_name})
    add_library(ucx::${_ucx_name} SHARED IMPORTED)
    set_target_properties(ucx::${_ucx_name} PROPERTIES
      IMPORTED_LOCATION "${_ucx_prefix}/lib${_ucx_name}.so.0"
      INTERFACE_INCLUDE_DIRECTORIES "${UCX_INCLUDE_DIRS}")
  endif()
endforeach()
unset(_ucx_prefix)

# `find_package(cuvmm)` gives the target `cuvmm::cuvmm`.
if(NOT TARGET cuvmm::cuvmm)
  get_filename_component(_cuvmm_prefix "${CMAKE_CURRENT_LIST_DIR}" REALPATH)
  get_filename_component(_cuvmm_prefix "${_cuvmm_prefix}/../../.." ABSOLUTE)
  add_library(cuvmm::cuvmm SHARED IMPORTED)
  set_target_properties(cuvmm::cuvmm PROPERTIES
    IMPORTED_LOCATION "${_cuvmm_prefix}/lib/libcuvmm.so.1"
    IMPORTED_SONAME libcuvmm.so.1
    INTERFACE_INCLUDE_DIRECTORIES "${_cuvmm_prefix}/include")
  unset(_cuvmm_prefix)
endif()

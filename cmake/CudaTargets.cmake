# Turns a request for GPUs into CUDA_ARCHITECTURES entries. It needs no compiler, so tests run it.

# The oldest PTX that has dependent launch. It serves every GPU without machine code here.
set(MOE4_PTX 90-virtual)

# `request` lists "all", capabilities such as 90 or 12.0, and PTX such as 80-virtual. `known` lists
# the capabilities that nvcc has, and `version` is nvcc's.
function(moe4_cuda_targets result request known version)
  list(TRANSFORM request REPLACE "^all(-major)?$" "80;86;89;90;100;110;120;${MOE4_PTX}")
  set(targets)
  foreach(item IN LISTS request)
    string(REGEX REPLACE "^sm_|\\." "" item "${item}")
    if(NOT item MATCHES "^([0-9]+)[af]?(-real|-virtual)?$" OR CMAKE_MATCH_1 LESS 80)
      message(FATAL_ERROR "MOE4_CUDA_ARCHITECTURES has '${item}', but takes native, all, "
                          "or capabilities from 80 on, such as 90;120")
    endif()
    set(capability ${CMAKE_MATCH_1})
    if(item MATCHES "-virtual$")
      list(APPEND targets ${item})
    elseif(NOT capability IN_LIST known)
      list(APPEND targets ${MOE4_PTX})
    elseif(capability LESS 90)
      list(APPEND targets ${capability}-real)
    elseif(capability EQUAL 90 OR version VERSION_LESS 12.9)  # Family targets came with 12.9.
      list(APPEND targets ${capability}a-real)
    else()
      math(EXPR family "${capability} / 10 * 10")
      list(APPEND targets ${family}f-real)
    endif()
  endforeach()
  list(REMOVE_DUPLICATES targets)
  set(${result} ${targets} PARENT_SCOPE)
endfunction()

option(MOE4_BLACKWELL_STAND_IN
       "For tests: run the blackwell backend on other GPUs too, with a plain kernel as its GEMM" OFF)

set(architectures ${MOE4_BLACKWELL_ARCHITECTURES})
set(kernels pack.cu describe.cu quantize.cu combine.cu)
if(MOE4_BLACKWELL_STAND_IN)
  set(architectures ${MOE4_PORTABLE_ARCHITECTURES})
  list(APPEND kernels stand_in.cu)
endif()
moe4_compile_kernels(blackwell "${architectures}" ${kernels})
list(JOIN architectures "," joined)
set(definitions MOE4_BLACKWELL_TARGETS="${joined}"
                MOE4_BLACKWELL_STAND_IN=$<IF:$<BOOL:${MOE4_BLACKWELL_STAND_IN}>,true,false>)

# CUTLASS compiles slowly, so each format is a source of its own, for its family's targets alone.
foreach(major 10 12)
  set(family sm${major}0)
  set(architectures ${MOE4_BLACKWELL_ARCHITECTURES})
  list(FILTER architectures INCLUDE REGEX ^${major})
  set(instances)
  foreach(format mxfp4 nvfp4)
    configure_file(instance.cu.in ${family}_${format}.cu @ONLY)
    list(APPEND instances ${CMAKE_CURRENT_BINARY_DIR}/${family}_${format}.cu)
  endforeach()
  moe4_compile_kernels(${family} "${architectures}" ${instances})
  list(JOIN architectures "," joined)
  list(APPEND definitions MOE4_SM${major}0_TARGETS="${joined}")
endforeach()

moe4_add_folders(moe4 .)
set_property(SOURCE backend.cpp TARGET_DIRECTORY moe4 PROPERTY COMPILE_DEFINITIONS ${definitions})

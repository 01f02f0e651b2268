# Finds the C++ dependencies, after installing pinned ones unless the builder brings their own.
option(MOE4_FETCH_DEPENDENCIES "Install the C++ dependencies (needs Python with py-rattler)" ON)

if(MOE4_FETCH_DEPENDENCIES)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
  set(script ${CMAKE_CURRENT_LIST_DIR}/fetch_dependencies.py)
  set(prefix ${PROJECT_BINARY_DIR}/dependencies)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${script})
  if(${script} IS_NEWER_THAN ${prefix}/complete)
    message(STATUS "Installing the C++ dependencies")
    execute_process(COMMAND ${Python_EXECUTABLE} ${script} ${prefix} COMMAND_ERROR_IS_FATAL ANY)
    file(TOUCH ${prefix}/complete)
  endif()
  list(PREPEND CMAKE_PREFIX_PATH ${prefix})
endif()

find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(Threads REQUIRED)

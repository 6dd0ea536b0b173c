# Stands in for a Slicer build: its macros only install the files that they are given.
file(WRITE "${CMAKE_BINARY_DIR}/nothing.cmake" "")
foreach(name USE_FILE EXTENSION_GENERATE_CONFIG EXTENSION_CPACK)
  set(Slicer_${name} "${CMAKE_BINARY_DIR}/nothing.cmake")
endforeach()
set(Slicer_QTSCRIPTEDMODULES_LIB_DIR modules)
set(Slicer_INSTALL_QTSCRIPTEDMODULES_LIB_DIR modules)

function(ctkMacroCompilePythonScript)
  cmake_parse_arguments(ARG "NO_INSTALL_SUBDIR;WITH_GENERIC_TESTS"
    "NAME;TARGET_NAME;SOURCE_DIR;DESTINATION_DIR;INSTALL_DIR" "SCRIPTS;RESOURCES" ${ARGN})
  foreach(file IN LISTS ARG_SCRIPTS ARG_RESOURCES)
    get_filename_component(folder "${file}" DIRECTORY)
    install(FILES "${ARG_SOURCE_DIR}/${file}" DESTINATION "${ARG_INSTALL_DIR}/${folder}")
  endforeach()
endfunction()

function(slicerMacroBuildScriptedModule)
  ctkMacroCompilePythonScript(SOURCE_DIR "${CMAKE_CURRENT_SOURCE_DIR}" INSTALL_DIR modules ${ARGN})
endfunction()

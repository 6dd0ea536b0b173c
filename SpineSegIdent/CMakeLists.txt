slicerMacroBuildScriptedModule(
  NAME SpineSegIdent
  SCRIPTS SpineSegIdent.py
  RESOURCES Resources/Icons/SpineSegIdent.png Resources/UI/SpineSegIdent.ui
  WITH_GENERIC_TESTS
  )

if(BUILD_TESTING)
  slicer_add_python_unittest(SCRIPT SpineSegIdent.py)
endif()

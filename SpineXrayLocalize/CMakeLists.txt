slicerMacroBuildScriptedModule(
  NAME SpineXrayLocalize
  SCRIPTS SpineXrayLocalize.py
  RESOURCES Resources/Icons/SpineXrayLocalize.png Resources/UI/SpineXrayLocalize.ui
  WITH_GENERIC_TESTS
  )

if(BUILD_TESTING)
  slicer_add_python_unittest(SCRIPT SpineXrayLocalize.py)
endif()

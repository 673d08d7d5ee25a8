foreach(template Header Source Package)
  file(READ ${template}.mustache ${template})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${template}.mustache)
endforeach()
configure_file(Templates.h.in Templates.h @ONLY)

quipc_compiler_library(QuipcLibrary InitialWeights.cpp Interface.cpp Library.cpp
  LINK QuipcCodegen QuipcFormat QuipcImport QuipcSafetensors ${CMAKE_DL_LIBS})

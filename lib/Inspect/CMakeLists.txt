file(READ Page.html PAGE)
file(READ Page.css STYLE)
file(READ Page.js SCRIPT)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS Page.html Page.css Page.js)
string(CONFIGURE "${PAGE}" PAGE @ONLY)
configure_file(PageText.h.in PageText.h @ONLY)

quipc_compiler_library(QuipcInspect Inspect.cpp Page.cpp Profile.cpp Table.cpp
  LINK QuipcFormat QuipcSupport)

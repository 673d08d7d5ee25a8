add_subdirectory(Quip)
add_subdirectory(Exec)

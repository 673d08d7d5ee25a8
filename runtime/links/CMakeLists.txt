add_library(QuipcLinks STATIC Crew.cpp Route.cpp Supervisor.cpp)
target_link_libraries(QuipcLinks PUBLIC QuipcFormat Threads::Threads)

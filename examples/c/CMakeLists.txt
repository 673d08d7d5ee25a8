cmake_minimum_required(VERSION 3.20)
project(train_in_c C)

# The folder that `quipc compile classifier.pt2 --emit=lib` wrote.
find_package(classifier REQUIRED)

add_executable(train train.c)
target_link_libraries(train PRIVATE classifier::classifier)

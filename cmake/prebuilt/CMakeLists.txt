# Lets scripts/wheel pack the checkout's finished build, without configuring or compiling it again.
cmake_minimum_required(VERSION 3.24)
project(quipc_prebuilt NONE)
install(SCRIPT ../../build/cmake_install.cmake)
install(SCRIPT ../FinishWheel.cmake)

# cmake -S examples/c -B /tmp/attend -DCMAKE_PREFIX_PATH="$(gen-kernels path)"
cmake_minimum_required(VERSION 3.19)
project(attend LANGUAGES C CXX)

find_package(attngen 0.1 CONFIG REQUIRED)
find_package(CUDAToolkit REQUIRED)

add_executable(attend attend.c)
target_compile_features(attend PRIVATE c_std_99)
target_link_libraries(attend PRIVATE attngen::attngen CUDA::cudart_static m)

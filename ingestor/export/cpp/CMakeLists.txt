# Engines that ukd exported. Build them with: cmake -S . -B build && cmake --build build
cmake_minimum_required(VERSION 3.18)
project(ukd_export LANGUAGES CXX)

set(UKD_PLUGIN_NAME ukd_engines CACHE STRING "The plugin's name, in hipDNN's log and in the name of its file")
set(UKD_CACHED_KERNELS 256 CACHE STRING "How many compiled kernels the plugin keeps beside those in use")

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
    set(CMAKE_CXX_FLAGS "-O2 ${CMAKE_CXX_FLAGS}")
endif()
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
# These undo what an enclosing project may ask for. An unknown feature is a NaN, a fused multiply-add would move scores
# away from those that ukd showed, and link-time optimisation would not find the embedded files.
add_compile_options(-fno-fast-math -ffp-contract=off -fno-lto)

# The selection library. Its one public header is ukd_select.h.
include(generated/sources.cmake)
add_library(ukd_select STATIC select.cpp ${generated_sources})
target_include_directories(ukd_select PUBLIC "${CMAKE_CURRENT_SOURCE_DIR}")
target_compile_features(ukd_select PUBLIC cxx_std_17)
target_compile_options(ukd_select PRIVATE $<$<CXX_COMPILER_ID:Clang>:-fbracket-depth=65536>)
set_target_properties(ukd_select PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 16)
set_source_files_properties(select.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_executable(ukd-select main.cpp)
target_link_libraries(ukd-select PRIVATE ukd_select)

# The plugin needs ROCm's libraries, and none of its headers.
find_library(UKD_HIP_LIBRARY amdhip64 HINTS ${ROCM_PATH} ENV ROCM_PATH PATHS /opt/rocm PATH_SUFFIXES lib)
find_library(UKD_HIPRTC_LIBRARY hiprtc HINTS ${ROCM_PATH} ENV ROCM_PATH PATHS /opt/rocm PATH_SUFFIXES lib)
if(NOT UKD_HIP_LIBRARY OR NOT UKD_HIPRTC_LIBRARY)
    message(STATUS "Skipping the hipDNN plugin: ROCm was not found. Install ROCm 6 or later, and set ROCM_PATH.")
    return()
endif()

find_package(Threads REQUIRED)
set(exports "${CMAKE_CURRENT_SOURCE_DIR}/plugin.map")
add_library(ukd_plugin MODULE plugin.cpp plugin_device.cpp plugin_knobs.cpp plugin_plan.cpp)
target_compile_definitions(ukd_plugin PRIVATE
    UKD_PLUGIN_NAME="${UKD_PLUGIN_NAME}" UKD_CACHED_KERNELS=${UKD_CACHED_KERNELS})
# Some releases of HIP's runtime hold a HIPRTC of their own, so the real one comes first.
target_link_libraries(ukd_plugin PRIVATE ukd_select "${UKD_HIPRTC_LIBRARY}" "${UKD_HIP_LIBRARY}" Threads::Threads)
target_link_options(ukd_plugin PRIVATE -Xlinker "--version-script=${exports}")
set_target_properties(ukd_plugin PROPERTIES
    OUTPUT_NAME "${UKD_PLUGIN_NAME}"
    LINK_DEPENDS "${exports}"
    UNITY_BUILD ON
    # It finds ROCm two folders above hipDNN's plugins, or else where it was built.
    INSTALL_RPATH "$ORIGIN/../.."
    INSTALL_RPATH_USE_LINK_PATH ON
    # Without this CMake pads the path with an empty entry, which makes the loader search the working folder.
    BUILD_WITH_INSTALL_RPATH ON)
install(TARGETS ukd_plugin LIBRARY DESTINATION lib/hipdnn_plugins/engines)

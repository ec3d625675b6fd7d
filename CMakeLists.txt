cmake_minimum_required(VERSION 3.25)
include(cmake/find_windows_compiler.cmake)
project(llamacore LANGUAGES CXX)

option(LLAMACORE_PYTHON "Build the Python module as well as the engine" ON)
option(LLAMACORE_DRIVER "Build the program through which tests reach an emulated engine" OFF)
option(LLAMACORE_WIDE "Build x86-64's instruction sets beyond AVX2" ON)
option(LLAMACORE_UNITY "Compile each folder as one file, since parsing headers is most of the work" ON)
set(LLAMACORE_SANITIZE "" CACHE STRING "The engine's sanitizers, as for -fsanitize")

if(MSVC)
  message(FATAL_ERROR "${compiler_advice}")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Link-time optimisation could move wide instructions into code that every processor runs.
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)
# A multiply and an add are fused only where the source says so, so every code path rounds alike.
add_compile_options(-Wall -Wextra -Wshadow -ffp-contract=off -fno-math-errno)
include_directories(csrc .)

if(LLAMACORE_SANITIZE)
  # Checked kernels take several times as long to optimise as to run.
  set(checks -fsanitize=${LLAMACORE_SANITIZE} -fno-sanitize-recover=all -O0 -g1)
  add_link_options(-fsanitize=${LLAMACORE_SANITIZE})
endif()

if(MINGW)
  # Python does not look on PATH for a module's libraries, so the compiler's own go inside it.
  add_link_options(-static)
endif()

# Compiles each top folder of the target as one file. Clang's analyzer follows includes from files of this name alone.
function(unify_folders target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${LLAMACORE_UNITY} UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source ${sources})
    file(RELATIVE_PATH path ${PROJECT_SOURCE_DIR} ${source})
    string(REGEX REPLACE "^(csrc/)?([^/]+)/.*" "\\2" folder ${path})
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder}_UnifiedSource)
  endforeach()
endfunction()

# The bindings take longest to compile, so they come first.
if(LLAMACORE_PYTHON)
  set(PYBIND11_FINDPYTHON ON)
  find_package(pybind11 CONFIG REQUIRED)
  file(GLOB binding_sources CONFIGURE_DEPENDS python/*.cpp)
  pybind11_add_module(_core NO_EXTRAS OPT_SIZE ${binding_sources})
  unify_folders(_core)
  target_link_libraries(_core PRIVATE engine)
  install(TARGETS _core DESTINATION llamacore)
endif()

# The engine, apart from its CPU kernels.
file(GLOB_RECURSE engine_sources CONFIGURE_DEPENDS csrc/*.cpp cuda/*.cpp opencl/*.cpp metal/*.cpp)
list(FILTER engine_sources EXCLUDE REGEX "csrc/cpu/kernels/[^/]*$")
if(WIN32)
  list(FILTER engine_sources EXCLUDE REGEX "posix.cpp$")
else()
  list(FILTER engine_sources EXCLUDE REGEX "windows.cpp$")
endif()
find_package(Threads REQUIRED)
add_library(engine OBJECT ${engine_sources})
target_compile_options(engine PRIVATE ${checks})
if(LLAMACORE_UNITY AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # GCC takes each source of a unity build for a header, and warns of its anonymous types.
  target_compile_options(engine PRIVATE -Wno-subobject-linkage)
endif()
target_include_directories(engine PRIVATE ${CMAKE_BINARY_DIR})
target_link_libraries(engine PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
unify_folders(engine)

# A GPU's driver compiles the kernels at run time, so their text goes into the engine.
file(GLOB kernel_sources CONFIGURE_DEPENDS csrc/gpu/kernels/* cuda/kernels/* opencl/kernels/* metal/kernels/*)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${kernel_sources})
foreach(source ${kernel_sources})
  file(READ ${source} kernel_text)
  cmake_path(GET source FILENAME name)
  string(APPEND embedded "{\"${name}\", R\"kernel(${kernel_text})kernel\"},\n")
endforeach()
file(CONFIGURE OUTPUT kernel_sources.inc CONTENT "@embedded@" @ONLY)

# Compiles the CPU kernels with one instruction set's flags, as k<Name>Kernels. The choice is made at run time.
# `float_isa` is the set whose float kernels it uses (csrc/cpu/kernels/entry_points.h).
function(add_instruction_set name float_isa)
  string(TOLOWER ${name} isa)
  file(GLOB sources CONFIGURE_DEPENDS csrc/cpu/kernels/*.cpp)
  list(REVERSE sources) # the quantized matmuls are the slowest to compile, and should not start last
  if(NOT isa STREQUAL float_isa)
    list(FILTER sources INCLUDE REGEX "/(quant_[^/]*|set).cpp$")
  endif()
  add_library(${isa} OBJECT ${sources})
  target_compile_options(${isa} PRIVATE ${ARGN} -fno-exceptions ${checks})
  target_compile_definitions(${isa} PRIVATE LLAMACORE_ISA=${isa} LLAMACORE_FLOAT_ISA=${float_isa}
    LLAMACORE_ISA_NAME="${isa}" LLAMACORE_ISA_HEADER="cpu/isa/${isa}.h" LLAMACORE_KERNEL_SET=k${name}Kernels)
  target_sources(engine INTERFACE $<TARGET_OBJECTS:${isa}>)
endfunction()

# On macOS, the architecture that is asked for need not be the machine's.
set(processor "${CMAKE_SYSTEM_PROCESSOR}")
if(CMAKE_OSX_ARCHITECTURES)
  set(processor "${CMAKE_OSX_ARCHITECTURES}")
endif()
if(processor MATCHES "^(x86_64|AMD64)$")
  set(avx2 -mavx2 -mfma -mf16c)
  if(MINGW AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # On Windows, GCC spills wide registers with aligned moves to a stack that it does not align (GCC bug 54412).
    include(CheckCXXCompilerFlag)
    check_cxx_compiler_flag(-Wa,-muse-unaligned-vector-move HAS_UNALIGNED_MOVES)
    if(NOT HAS_UNALIGNED_MOVES)
      message(FATAL_ERROR "This MinGW is too old: its binutils must be 2.38 or later.\n${compiler_advice}")
    endif()
    list(APPEND avx2 -Wa,-muse-unaligned-vector-move)
  endif()
  if(LLAMACORE_WIDE)
    add_instruction_set(AvxVnni avx2 ${avx2} -mavxvnni)
    set(avx512bw ${avx2} -mavx512f -mavx512bw -mavx512vl -mavx512dq)
    add_instruction_set(Avx512 avx512bw ${avx512bw} -mavx512vnni)
    add_instruction_set(Avx512Bw avx512bw ${avx512bw})
  else()
    target_compile_definitions(engine PRIVATE LLAMACORE_NARROW)
  endif()
  add_instruction_set(Avx2 avx2 ${avx2})
elseif(processor MATCHES "^(aarch64|arm64|ARM64)$")
  # Ordering the instructions before it has given out the registers makes GCC spill a tile.
  set(neon $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  add_instruction_set(Neon neon ${neon})
  if(APPLE)
    add_instruction_set(DotProd neon ${neon})
    add_instruction_set(I8mm neon ${neon} -mcpu=apple-m1+i8mm)
  else()
    # Without these it copies a tile's sums between registers.
    set(no_copies $<$<CXX_COMPILER_ID:GNU>:-fno-tree-ter> $<$<CXX_COMPILER_ID:GNU>:-frename-registers>)
    add_instruction_set(DotProd neon ${neon} ${no_copies} -march=armv8.2-a+dotprod)
    add_instruction_set(I8mm neon ${neon} -march=armv8.2-a+dotprod+i8mm)
  endif()
endif()
add_instruction_set(Scalar scalar)

if(LLAMACORE_DRIVER)
  add_executable(driver tests/support/driver.cpp)
  target_link_libraries(driver PRIVATE engine)
  # It is there to test another processor's kernels. The rest takes longer to optimise than to run.
  target_compile_options(engine PRIVATE $<$<CONFIG:Release>:-O1>)
  target_compile_options(scalar PRIVATE -O0)
endif()

# On Windows, CMake would pick Microsoft's compiler, which lacks the vector types that the kernels are written in.
# This picks the first Clang or MinGW that can link a C++20 program, unless the user has named a compiler.
set(compiler_advice [[
llamacore needs Clang or MinGW-w64; Microsoft's cl.exe and clang-cl cannot build it. Install one of these:
  - MinGW-w64, which needs nothing else:  winget install BrechtSanders.WinLibs.POSIX.UCRT
  - In the Visual Studio Installer, "Desktop development with C++" with "C++ Clang tools for Windows".
Then open a new terminal and run the same command. To choose a compiler, set CXX to its clang++.exe or g++.exe.]])

function(links_cxx20 result compiler)
  set(probe "${CMAKE_BINARY_DIR}/compiler_probe")
  file(WRITE "${probe}.cpp" "#include <span>\n#include <thread>\nint main() { std::thread([] {}).join(); }\n")
  execute_process(COMMAND "${compiler}" -std=c++20 -pthread "${probe}.cpp" -o "${probe}.exe"
    RESULT_VARIABLE status OUTPUT_QUIET ERROR_QUIET)
  if(NOT status EQUAL 0)
    message(STATUS "Passing over ${compiler}, which cannot link a C++20 program")
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

if(CMAKE_HOST_WIN32 AND NOT CMAKE_CXX_COMPILER AND NOT CMAKE_TOOLCHAIN_FILE AND "$ENV{CXX}" STREQUAL "")
  # Neither LLVM's installer nor Visual Studio's puts Clang on PATH.
  set(folders "")
  foreach(variable "ProgramFiles" "ProgramFiles(x86)")
    file(TO_CMAKE_PATH "$ENV{${variable}}" root)
    file(GLOB found "${root}/LLVM/bin" "${root}/Microsoft Visual Studio/*/*/VC/Tools/Llvm/x64/bin")
    list(APPEND folders ${found})
  endforeach()
  find_program(CMAKE_CXX_COMPILER NAMES clang++ g++ PATHS ${folders} VALIDATOR links_cxx20)
  if(NOT CMAKE_CXX_COMPILER)
    message(FATAL_ERROR "${compiler_advice}")
  endif()
endif()

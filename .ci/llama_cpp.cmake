# Included in llama-cpp-python's build. More than half of that is a library for llama.cpp's own programs, which
# Python never loads.
set(LLAMA_BUILD_COMMON OFF)

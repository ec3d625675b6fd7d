"""How the build picks a compiler on Windows. CMake runs that script here, with this machine's compiler."""

import os
import shutil
import subprocess

import pytest
from emulated import ROOT

CMAKE, COMPILER = shutil.which("cmake"), shutil.which("c++")
pytestmark = pytest.mark.skipif(os.name == "nt" or not (CMAKE and COMPILER), reason="needs CMake and a shell")
WORKING = f'PATH="{os.environ["PATH"]}" exec "{COMPILER}" "$@"'
STUDIO = "Programs (x86)/Microsoft Visual Studio/2022/BuildTools/VC/Tools/Llvm/x64/bin/clang++"


def choose(folder, programs):
    for name, body in programs.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    (folder / "choose.cmake").write_text(
        f'set(CMAKE_HOST_WIN32 ON)\ninclude("{ROOT}/cmake/find_windows_compiler.cmake")\n'
        'message("${CMAKE_CXX_COMPILER}")'
    )
    folders = {"PATH": "bin", "ProgramFiles": "Programs", "ProgramFiles(x86)": "Programs (x86)"}
    env = {key: str(folder / name) for key, name in folders.items()}
    return subprocess.run([CMAKE, "-P", "choose.cmake"], cwd=folder, env=env, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("programs", "chosen"),
    [
        ({"bin/clang++": "exit 1", "bin/g++": WORKING}, "bin/g++"),  # Clang without a C++ library
        ({"Programs/LLVM/bin/clang++": WORKING}, "Programs/LLVM/bin/clang++"),
        ({STUDIO: WORKING}, STUDIO),
    ],
)
def test_it_takes_a_compiler_that_works(tmp_path, programs, chosen):
    assert choose(tmp_path, programs).stderr.strip() == str(tmp_path / chosen)


def test_without_one_it_says_what_to_install(tmp_path):
    result = choose(tmp_path, {"bin/cl": "exit 0"})
    assert result.returncode != 0
    assert "winget install" in result.stderr

"""Our table of the driver agrees with NVIDIA's `cuda.h`, as a C++ compiler reads it.

`scripts/wine header` runs it with a cross-compiler as `CXX`, for Windows's sizes and handles.
"""

import os
import re
import subprocess
from importlib.metadata import distribution
from pathlib import Path

import pytest

COMPILER = os.environ.get("CXX", "g++")
SYSTEM, HANDLE_TYPE = ("windows", "WIN32") if "mingw" in COMPILER else ("linux", "POSIX_FILE_DESCRIPTOR")
SOURCE = Path(__file__).parent.parent / "crates/tensorferry/src"
TABLE = (SOURCE / "cuda/table.rs").read_text()
PRELUDE = """
#include <cuda.h>
#include <cstddef>
#include <type_traits>
using c_int = int; using c_uint = unsigned; using c_char = char; using c_void = void; using u32 = unsigned;
using u64 = unsigned long long; using usize = size_t; using isize = ptrdiff_t;
using Status = int; using Object = size_t; using Address = u64;
template <class T> constexpr size_t size = sizeof(T);
template <> constexpr size_t size<void> = 0;
template <> constexpr size_t size<const void> = 0;
// Equal in size; and where ours is a pointer, so is theirs, to something of the same size.
template <class Ours, class Theirs> constexpr bool alike = sizeof(Ours) == sizeof(Theirs);
template <class Ours, class Theirs> constexpr bool alike<Ours*, Theirs> = false;
template <class Ours, class Theirs> constexpr bool alike<Ours*, Theirs*> = size<Ours> == size<Theirs>;
template <class... Ours> struct takes {
    template <class... Theirs> static constexpr bool like(CUresult (*)(Theirs...)) { return (alike<Ours, Theirs> && ...); }
};
"""
FIELDS = {
    "kind": "type",
    "requested_handle_types": "requestedHandleTypes",
    "win32_handle_meta_data": "win32HandleMetaData",
    "alloc_flags": "allocFlags",
}


def in_cpp(rust):
    if match := re.fullmatch(r"\*(?:mut|const) (.+)", rust):
        return f"std::add_pointer_t<{in_cpp(match[1])}>"
    return re.sub(r"\[u8; (\d+)\]", r"std::type_identity_t<char[\1]>", rust)


def assertions(table):
    for name, value in re.findall(r"const (\w+): \w+ = (\d+);", table):
        yield f"static_assert({'CUDA' if name.startswith(('ERROR', 'SUCCESS')) else 'CU'}_{name} == {value});"
    handle_type = re.search(r"CUDA_HANDLE_TYPE: u32 = (\d+)", (SOURCE / f"os/{SYSTEM}/mod.rs").read_text())[1]
    yield f"static_assert(CU_MEM_HANDLE_TYPE_{HANDLE_TYPE} == {handle_type});"
    for name, body in re.findall(r"#\[repr\(C\)\]\npub\(super\) struct (\w+) \{(.*?)\}", table, re.DOTALL):
        fields, theirs = re.findall(r"pub (\w+): (.+),", body), f"CUm{name[1:]}"
        yield f"struct {name} {{ {''.join(f'{in_cpp(kind)} {field}; ' for field, kind in fields)}}};"
        yield f"static_assert(sizeof({name}) == sizeof({theirs}) && alignof({name}) == alignof({theirs}));"
        for field, _ in fields:
            yield f"static_assert(offsetof({name}, {field}) == offsetof({theirs}, {FIELDS.get(field, field)}));"
    functions = re.findall(r"^    (cu\w+)\((.*)\);$", table, re.MULTILINE)
    functions += re.findall(r'pub (cu\w+): Option<unsafe extern "C" fn\((.*)\) -> Status>', table)
    for name, arguments in functions:
        types = ", ".join(in_cpp(argument) for argument in arguments.split(", ") if argument)
        yield f"static_assert(takes<{types}>::like(&{name}));"
        # The header renames a function whose plain name is an older version's.
        yield f"#ifdef {name}\nstatic_assert(sizeof(TEXT({name})) == {len(name) + 1});\n#endif"


def compile_against_header(table):
    header = next(file for file in distribution("nvidia-cuda-runtime").files if file.name == "cuda.h").locate()
    program = "\n".join([PRELUDE, "#define QUOTE(x) #x", "#define TEXT(x) QUOTE(x)", *assertions(table)])
    command = [COMPILER, "-std=c++20", "-fsyntax-only", f"-I{header.parent}", "-xc++", "-"]
    return subprocess.run(command, input=program, capture_output=True, text=True)


def test_every_constant_layout_and_signature_matches():
    checks = "\n".join(assertions(TABLE))
    assert all(name in checks for name in re.findall(r"\bcu[A-Z]\w+|\b[A-Z]+_[A-Z_]+\b|\bMem[A-Z]\w+", TABLE))
    result = compile_against_header(TABLE)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("NOT_READY: Status = 600", "NOT_READY: Status = 601"),
        ("[u8; 8]", "[u8; 16]"),
        ("cuInit(c_uint)", "cuInit(usize)"),
        ("cuMemGetInfo_v2(*mut usize", "cuMemGetInfo_v2(*mut c_uint"),
        ("cuMemGetInfo_v2", "cuMemGetInfo"),
    ],
)
def test_a_mistake_is_caught(right, wrong):
    assert "static assertion failed" in compile_against_header(TABLE.replace(right, wrong)).stderr

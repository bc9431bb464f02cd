"""Files that tie the generated C into a build system. Several models can share a folder."""

import re
from pathlib import Path

from armc.artifacts import c_text
from armc.errors import InputError

_CMAKE = """\
add_library({name} STATIC "${{CMAKE_CURRENT_LIST_DIR}}/{source}")
target_include_directories({name} PUBLIC "${{CMAKE_CURRENT_LIST_DIR}}")
# The header's helpers call rintf.
target_link_libraries({name} INTERFACE m)
# Without this target, add the folder of ethosu_driver.h to the library's include directories.
target_link_libraries({name} PUBLIC $<TARGET_NAME_IF_EXISTS:ethosu_core_driver>)
"""

_ZEPHYR_SHARED = {
    "module.yml": "build:\n  cmake: zephyr\n  kconfig: zephyr/Kconfig\n",
    "Kconfig": 'rsource "Kconfig.*"\n',
    "CMakeLists.txt": """\
file(GLOB models CONFIGURE_DEPENDS "${CMAKE_CURRENT_LIST_DIR}/*.cmake")
foreach(model IN LISTS models)
  include("${model}")
endforeach()
""",
}

_KCONFIG = """\
config {NAME}_MODEL
\tbool "The model {name}, on the Ethos-U"
\tdefault y
\tdepends on ETHOS_U || ARM_ETHOS_U

config {NAME}_CALLER_ARENA
\tbool "The application gives it its arena, with {name}_set_arena"
\tdepends on {NAME}_MODEL

config {NAME}_CALLER_FAST_SCRATCH
\tbool "The application gives it its fast scratch, with {name}_set_fast_scratch"
\tdepends on {NAME}_MODEL
"""

_ZEPHYR_CMAKE = """\
if(CONFIG_{NAME}_MODEL)
  zephyr_library_named({name}_model)
  zephyr_library_sources("${{CMAKE_CURRENT_LIST_DIR}}/../{source}")
  zephyr_include_directories("${{CMAKE_CURRENT_LIST_DIR}}/..")
  zephyr_library_compile_definitions_ifdef(CONFIG_{NAME}_CALLER_ARENA {NAME}_CALLER_ARENA)
  zephyr_library_compile_definitions_ifdef(CONFIG_{NAME}_CALLER_FAST_SCRATCH {NAME}_CALLER_FAST_SCRATCH)
endif()
"""


def cmake_library(source: Path) -> dict[Path, bytes]:
    return {source.with_suffix(".cmake"): _marked(_CMAKE.format(**_names(source)))}


def zephyr_module(source: Path) -> dict[Path, bytes]:
    names = _names(source)
    own = {"Kconfig.{name}": _KCONFIG, "{name}.cmake": _ZEPHYR_CMAKE}
    files = _ZEPHYR_SHARED | {file.format(**names): text.format(**names) for file, text in own.items()}
    return {source.parent / "zephyr" / file: _marked(text) for file, text in files.items()}


def _names(source: Path) -> dict[str, str]:
    if re.search(r'[$;"\\]', source.name):
        raise InputError(f"CMake cannot name a file called {source.name}; choose a plainer name with -o")
    name = c_text.identifier(source.stem)
    return {"name": name, "NAME": name.upper(), "source": source.name}


def _marked(text: str) -> bytes:
    return f"# {c_text.NOTICE}\n{text}".encode(errors="surrogateescape")

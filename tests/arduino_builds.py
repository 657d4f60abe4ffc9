"""Editing a sketch's wiring, and building it with Debian's Arduino toolchain."""

import re
import shutil
from pathlib import Path

from boards import run_command

MEGA = ["BOARD_TAG=mega", "BOARD_SUB=atmega2560"]
UNO = ["BOARD_TAG=uno", "BOARD_SUB="]
#: This AVR takes the portable path.
LEONARDO = ["BOARD_TAG=leonardo", "BOARD_SUB="]
_CORE_DIRECTORY = "/usr/share/arduino/hardware/arduino/avr"
_MAKE_SETTINGS = ["OBJDIR=build", "TARGET=image", "OPTIMIZATION_FLAGS=-Os -Wextra"]


def is_toolchain_installed():
    has_core = Path("/usr/share/arduino/Arduino.mk").exists() and Path(_CORE_DIRECTORY).exists()
    return has_core and all(map(shutil.which, ["avr-g++", "make"]))


def edit_wiring(directory, **settings):
    """Replace the value of each macro in `settings` in the sketch's `wiring.h`."""
    path = directory / "wiring.h"
    text = path.read_text()
    for name, value in settings.items():
        text, match_count = re.subn(rf"(?m)^#define {name} .*", f"#define {name} {value}", text)
        assert match_count == 1, name
    path.write_text(text)


def build_sketch(directory, board=MEGA):
    """Build with the sketch's Makefile. Return the ELF file, and the warnings that are not of the Arduino core."""
    # Options of an outer make, such as its job server, are not for this one.
    output = run_command(directory, "env", "MAKEFLAGS=", "make", *board, *_MAKE_SETTINGS)
    warnings = [line for line in output.splitlines() if "warning:" in line and not line.startswith(_CORE_DIRECTORY)]
    return directory / "build" / "image.elf", warnings


def check_wiring(directory):
    """Compile the checks of `wiring.h` for a Mega. It raises `RuntimeError` with the compiler's errors."""
    options = ["-mmcu=atmega2560", "-DF_CPU=16000000L", "-DARDUINO_ARCH_AVR", "-std=gnu++11", "-Os", "-fsyntax-only"]
    options += [f"-I{_CORE_DIRECTORY}/cores/arduino", f"-I{_CORE_DIRECTORY}/variants/mega"]
    run_command(directory, "avr-g++", *options, "-x", "c++", "board_avr.cpp", f"{directory.name}.ino")


def measure_image_sizes(image_path):
    """Return the bytes of flash and of static RAM."""
    text, data, bss = map(int, run_command(image_path.parent, "avr-size", image_path.name).split()[6:9])
    return text + data, data + bss

"""Compiling an exported `controller.c` for a Cortex-M4F and an AVR, and running it under QEMU and simavr."""

import re
import shutil
import subprocess
from typing import NamedTuple

import numpy as np

WARNING_OPTIONS = ["-Wall", "-Wextra", "-pedantic", "-Werror"]
_TIMEOUT_SECONDS = 300

#: For each row of inputs, this prints the bits of the command, the fault and the timer's ticks.
_MAIN_SOURCE = """
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "controller.h"
{platform_source}
static const float inputs[][{width}] PROGMEM = {{{rows}}};
int main(void) {{
    controller_state state;
    controller_reset(&state);
    start_board();
    for (size_t i = 0; i < sizeof inputs / sizeof *inputs; i++) {{
        float row[{width}], command;
        uint32_t bits;
        memcpy_P(row, inputs[i], sizeof row);
        start_timer();
        int fault = controller_step(&state, {arguments}, &command);
        unsigned long ticks = read_timer();
        memcpy(&bits, &command, sizeof bits);
        printf("step %lu %d %lu\\n", (unsigned long)bits, fault, ticks);
    }}
    stop_board();
}}
"""
_CORTEX_M4F_SOURCE = """
#define PROGMEM
#define memcpy_P memcpy
#define SYSTICK ((volatile uint32_t *)0xE000E010)
extern void _start(void);
static void reset_board(void) { *(volatile uint32_t *)0xE000ED88 |= 0xF << 20; _start(); }
__attribute__((section(".vectors"), used))
static void (*const vectors[])(void) = {(void (*)(void))0x20100000, reset_board};
static uint32_t start_ticks;
static void start_board(void) { SYSTICK[1] = 0xFFFFFF, SYSTICK[2] = 0, SYSTICK[0] = 5; }
static void start_timer(void) { start_ticks = SYSTICK[2]; }
static uint32_t read_timer(void) { return (start_ticks - SYSTICK[2]) & 0xFFFFFF; }
static void stop_board(void) { exit(0); }
"""
_AVR_SOURCE = """
#include <avr/io.h>
#include <avr/pgmspace.h>
#include <avr/sleep.h>
static int send_character(char character, FILE *stream) {
    loop_until_bit_is_set(UCSR0A, UDRE0);
    UDR0 = character;
    return 0;
}
static FILE serial = FDEV_SETUP_STREAM(send_character, NULL, _FDEV_SETUP_WRITE);
static void start_board(void) { UCSR0B = 1 << TXEN0, TCCR1B = 3, stdout = &serial; }
static void start_timer(void) { TCNT1 = 0; }
static uint32_t read_timer(void) { return TCNT1; }
/* simavr exits when the processor sleeps with interrupts disabled. */
static void stop_board(void) { sleep_mode(); }
"""


class Board(NamedTuple):
    """A toolchain and an emulator. `counts_per_tick` converts the timer's ticks to instructions or cycles."""

    tool_prefix: str
    compiler_options: list[str]
    linker_options: list[str]
    emulator: list[str]
    platform_source: str
    counts_per_tick: int

    def is_installed(self):
        return all(map(shutil.which, [f"{self.tool_prefix}gcc", self.emulator[0]]))

    def run_compiler(self, directory, *arguments):
        return run_command(directory, f"{self.tool_prefix}gcc", *self.compiler_options, *arguments)


# The timer counts at 25 MHz, and `-icount shift=0` makes QEMU count 1 ns per instruction.
CORTEX_M4F = Board(
    "arm-none-eabi-",
    ["-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16", "-O2"],
    ["--specs=rdimon.specs", "-Wl,--section-start=.vectors=0"],
    ["qemu-system-arm", "-M", "mps2-an386", "-nographic", "-semihosting", "-icount", "shift=0", "-kernel"],
    _CORTEX_M4F_SOURCE,
    40,
)
# The timer's prescaler is 64, and -Os is Arduino's optimization level.
ATMEGA2560 = Board(
    "avr-", ["-mmcu=atmega2560", "-Os"], [], ["simavr", "-m", "atmega2560", "-f", "16000000"], _AVR_SOURCE, 64
)
#: The native compiler, which has no emulator.
HOST = Board("", ["-O2"], [], ["gcc"], "", 0)


def run_command(directory, *command):
    """Return stdout and stderr of `command`, or raise `RuntimeError` with both if it fails."""
    process = subprocess.run(
        command,
        cwd=directory,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=_TIMEOUT_SECONDS,
        check=False,
    )
    output = process.stdout + process.stderr
    if process.returncode:
        raise RuntimeError(f"{command[0]} exited with {process.returncode}: {output}")
    return output


def compile_controller(board, directory, *options):
    """Compile `controller.o`. Return the sum of its stack frames, and the header's bound on the stack."""
    board.run_compiler(directory, "-std=c99", *WARNING_OPTIONS, *options, "-fstack-usage", "-c", "controller.c")
    stack_bytes = sum(int(line.split("\t")[1]) for line in (directory / "controller.su").read_text().splitlines())
    macros = board.run_compiler(directory, *options, "-E", "-dM", "controller.h")
    return stack_bytes, int(re.search(r"CONTROLLER_STACK_BYTES (\d+)", macros)[1])


def measure_sizes(board, directory):
    """Return the bytes of flash and of static RAM of `controller.o`, linked with only the libraries that it calls."""
    options = ["--specs=nano.specs"] if board is CORTEX_M4F else []
    options += ["-nostartfiles", "-Wl,-e,controller_step,--gc-sections"]
    board.run_compiler(directory, "controller.o", *options, "-lm", "-o", "alone.elf")
    text, data, bss = map(int, run_command(directory, f"{board.tool_prefix}size", "alone.elf").split()[6:9])
    return text + data, data + bss


def emulate_controller(board, directory, readings, goals=None):
    """Run `controller.o` on each row of `readings` and `goals`. Return the commands, faults and counts of each step."""
    inputs = np.float32(readings if goals is None else np.hstack([readings, goals]))
    rows = ",".join("{" + ",".join(map(str, row)) + "}" for row in inputs)
    source = _MAIN_SOURCE.format(
        platform_source=board.platform_source,
        width=inputs.shape[1],
        rows=rows.replace("nan", '__builtin_nan("")').replace("inf", "__builtin_inf()"),
        arguments="row" if goals is None else "row, row + CONTROLLER_READINGS",
    )
    (directory / "main.c").write_text(source)
    board.run_compiler(directory, "-std=c99", "main.c", "controller.o", *board.linker_options, "-lm", "-o", "main.elf")
    output = run_command(directory, *board.emulator, "main.elf")
    bits, faults, ticks = np.array(re.findall(r"step (\d+) (\d+) (\d+)", output), np.uint32).T.copy()
    assert len(bits) == len(inputs), output
    return bits.view(np.float32), faults, ticks * board.counts_per_tick

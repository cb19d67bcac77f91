"""Run a C program on this machine and on emulated cores. It prints with `board_print`."""

import pytest

from snn_exporters.c import cortex_m4
from tests.exporters.c.building import SANITISED, STRICT, needs, shell

ON_THE_HOST = """
#include <stdio.h>
void board_print(const char *text) { fputs(text, stdout); }
"""

# What a compiler may call in any program, and what both kinds of core do after a reset.
BARE_METAL = """
#include <stddef.h>
#include <stdint.h>
extern char stack[];
int main(void);
static void semihost(uintptr_t operation, uintptr_t argument);
void board_print(const char *text) { semihost(0x04, (uintptr_t)text); }
void start(void) { semihost(0x18, main() == 0 ? 0x20026 : 0x20023); }
__attribute__((aligned(4))) void fault(void) { semihost(0x18, 0x20023); }
void *memset(void *to, int byte, size_t size)
{
    while (size--) ((volatile char *)to)[size] = (char)byte;
    return to;
}
void *memcpy(void *to, const void *from, size_t size)
{
    while (size--) ((volatile char *)to)[size] = ((const char *)from)[size];
    return to;
}
const uintptr_t __stack_chk_guard = 0x5a5a5a5a;
void __stack_chk_fail(void) { fault(); }
#ifdef __arm__
static void semihost(uintptr_t operation, uintptr_t argument)
{
    register uintptr_t r0 __asm__("r0") = operation, r1 __asm__("r1") = argument;
    __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
}
__attribute__((section(".first"), used)) static const struct { void *top; void (*handlers[3])(void); }
    vectors = {stack, {start, fault, fault}};
#else
static void semihost(uintptr_t operation, uintptr_t argument)
{
    register uintptr_t a0 __asm__("a0") = operation, a1 __asm__("a1") = argument;
    __asm__ volatile(".balign 16; .option push; .option norvc;"
        "slli x0, x0, 31; ebreak; srai x0, x0, 7; .option pop"
        : "+r"(a0) : "r"(a1) : "memory");
}
__asm__(".pushsection .first, \\"ax\\"; .option arch, +zicsr; la t0, fault; csrw mtvec, t0;"
    "la sp, stack; j start; .popsection");
#endif
"""

LAYOUT = """
SECTIONS {{
    .text {flash} : {{ KEEP(*(.first)) *(.text*) *(.rodata*) *(.srodata*) }}
    .bss {ram} (NOLOAD) : {{ *(.sbss*) *(.bss*) . = ALIGN(16) + 4K; stack = .; }}
    /DISCARD/ : {{ *(.ARM.exidx*) }}
}}
"""

QUIET = "-display none -monitor none -serial none -nic none -semihosting"
ARM, RISC_V = cortex_m4.COMPILER, "riscv64-unknown-elf-gcc"
M0, M4 = "-mthumb -mcpu=cortex-m0", "-mthumb -mcpu=cortex-m4"
MPS2 = "qemu-system-arm -M mps2-an386", 0, 0x20000000
MICRO_BIT = "qemu-system-arm -M microbit -global nrf51-soc.sram-size=262144", 0, 0x20000000
VIRT = "qemu-system-riscv32 -M virt -bios none", 0x80000000, 0x80400000

# By name: the compiler, and any emulator with the addresses of its flash and its RAM.
BOARDS = {
    "host": ("gcc -O2", None),
    "host sanitised": (f"gcc -O0 {SANITISED}", None),
    "host portable sanitised": (f"gcc -O0 -DSNN_PORTABLE {SANITISED}", None),
    "host with the vectors of Arm": ("gcc -O1 -U__SSE2__ -D__ARM_NEON", None),
    "host without vectors, sanitised": (f"gcc -O0 -U__SSE2__ {SANITISED}", None),
    "host clang": ("clang -O2", None),
    "cortex-m4": (f"{ARM} -O2 {M4}", MPS2),
    "cortex-m4 portable": (f"{ARM} -O2 {M4} -DSNN_PORTABLE", MPS2),
    "cortex-m4 unoptimised": (f"{ARM} -O0 -fstack-protector-all {M4}", MPS2),
    "cortex-m4 small": (f"{ARM} -Os -flto {M4}", MPS2),
    "cortex-m4 clang": (f"clang --target=arm-none-eabi -mfloat-abi=soft -fshort-enums -O2 {M4}", MPS2),
    "cortex-m0": (f"{ARM} -O2 {M0}", MICRO_BIT),
    "rv32imac": (f"{RISC_V} -O2 -march=rv32imac -mabi=ilp32", VIRT),
}


def boards(*quick):
    """For `parametrize`. All but the `quick` ones are slow."""
    found = []
    for name, (compiler, emulator) in BOARDS.items():
        tools = needs(compiler.split()[0], *([emulator[0].split()[0]] if emulator else []))
        found.append(pytest.param(name, marks=[tools] if name in quick else [tools, pytest.mark.slow]))
    return found


def printed_on(board, folder, main):
    """By a program of the source `main` and the folder's `snn.c`."""
    compiler, emulator = BOARDS[board]
    (folder / "program.c").write_text(main)
    (folder / "board.c").write_text(BARE_METAL if emulator else ON_THE_HOST)
    if not emulator:
        return shell(f"{compiler} {STRICT} program.c snn.c board.c -o program -lm && ./program", folder)
    command, flash, ram = emulator
    (folder / "board.ld").write_text(LAYOUT.format(flash=hex(flash), ram=hex(ram)))
    linker = f"{ARM} {M4}" if compiler.startswith("clang") else compiler
    shell(f"{compiler} {STRICT} -ffreestanding -c program.c snn.c", folder)
    flags = "-O1 -fno-lto -fno-stack-protector -ffreestanding -c board.c"
    shell(
        f"{linker} {flags} && {linker} -nostdlib -T board.ld program.o snn.o board.o -lgcc -o program", folder
    )
    return shell(f"timeout 60 {command} {QUIET} -kernel program 2>&1 | grep -v warning", folder)

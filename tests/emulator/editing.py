"""Changes the commands of a compiled program."""

import struct
from dataclasses import replace

from armc.backends.ethos_u.emulator.commands import COMMAND_SETS, LONG, parse, unwrap


def commands_of(program):
    return [(name, value) for _, name, value in parse(*unwrap(program.command_stream))]


def with_commands(program, commands):
    codes = {command.name: code for code, command in COMMAND_SETS[unwrap(program.command_stream)[0].family].items()}
    words = []
    for name, value in commands:
        code = codes[name]
        words += [code | value >> 32 << 16, value & 0xFFFFFFFF] if code & LONG else [code | value << 16]
    payload = struct.pack(f"<{len(words) + 1}I", 2 | len(words) << 16, *words)
    return replace(program, command_stream=program.command_stream[:28] + payload)


def edited(program, **changes):
    """Each named command gets the value, or is left out for None."""
    commands = [(name, changes.get(name, value)) for name, value in commands_of(program)]
    assert commands != commands_of(program)
    return with_commands(program, [(name, value) for name, value in commands if value is not None])

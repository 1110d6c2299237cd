"""Reads a kernel that Triton has compiled, from the ELF file that is given to the driver."""

import struct

# Codes of the records in the section `.nv.info`.
_REGISTERS = 0x2F
_FRAME_BYTES = 0x11


class Cubin:
    def __init__(self, image):
        (table,) = struct.unpack_from("<Q", image, 0x28)
        entry_size, count, index_of_names = struct.unpack_from("<3H", image, 0x3A)
        # Of each section: the offset of its name, and its own offset and size.
        entries = [
            struct.unpack_from("<I20xQQ", image, table + i * entry_size) for i in range(count)
        ]
        names = image[entries[index_of_names][1] :]
        self._sections = {
            names[name : names.index(0, name)].decode(): image[offset : offset + size]
            for name, offset, size in entries
        }

    @property
    def ptx(self):
        """ptxas keeps its input beside the line numbers, with a NUL for each line's end."""
        if ".nv_debug_ptx_txt" not in self._sections:
            raise ValueError("this kernel holds no PTX. Unset TRITON_DISABLE_LINE_INFO.")
        return self._sections[".nv_debug_ptx_txt"].replace(b"\0", b"\n").decode()

    @property
    def registers(self):
        return self._record(_REGISTERS)

    @property
    def spilled_bytes(self):
        return self._record(_FRAME_BYTES)

    def _record(self, wanted):
        records = self._sections[".nv.info"]
        position = 0
        while True:
            form, code, size = struct.unpack_from("<BBH", records, position)
            if code == wanted:
                return struct.unpack_from("<I", records, position + 8)[0]  # After its symbol.
            position += 4 + (size if form == 4 else 0)  # In other forms, `size` is the value.

"""A script that prints the UUID and name of each visible GPU, in CUDA's own order.

It runs in a process of its own, since the driver reads CUDA_VISIBLE_DEVICES only once, and a
process that has started it cannot use CUDA after a fork. It fails where there is no driver.
"""

import ctypes
import uuid


def main() -> None:
    driver = ctypes.CDLL("libcuda.so.1")

    def call(function: str, *arguments: object) -> None:
        if status := getattr(driver, function)(*arguments):
            raise SystemExit(f"{function} gave {status}")

    count, device = ctypes.c_int(), ctypes.c_int()
    identity, name = ctypes.create_string_buffer(16), ctypes.create_string_buffer(256)
    call("cuInit", 0)
    call("cuDeviceGetCount", ctypes.byref(count))
    for index in range(count.value):
        call("cuDeviceGet", ctypes.byref(device), index)
        call("cuDeviceGetUuid_v2", identity, device)  # of a MIG slice itself, and not its card
        call("cuDeviceGetName", name, len(name), device)
        print(f"GPU-{uuid.UUID(bytes=identity.raw)}, {name.value.decode()}")


if __name__ == "__main__":
    main()

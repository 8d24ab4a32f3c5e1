"""What the PyTorch peers share. Each is a process of one thread, for one core or one GPU.

As a command, it prints how many GPUs PyTorch finds.
"""

import time

import torch


def set_up(platform, number):
    """Asks for full float32 products, without TF32, and gives the device of the process with that number."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.set_float32_matmul_precision("highest")
    torch.manual_seed(number)
    if platform == "cpu":
        return torch.device("cpu")
    torch.cuda.set_device(number)
    return torch.device("cuda", number)


def clock(device):
    """The time in seconds, once the device has done all that it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def steps_a_second(step, seconds, device):
    for _ in range(3):
        step()
    start, steps = clock(device), 0
    # Waiting for the device after each step would leave it idle while Python queues the next.
    while time.perf_counter() - start < seconds:
        step()
        steps += 1
    return steps / (clock(device) - start)


if __name__ == "__main__":
    print(torch.cuda.device_count())

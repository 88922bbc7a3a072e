"""What a process holds, and whether that grows."""

import gc

import psutil
import torch

MIB = 2**20
# Over a whole soak. A call that kept one object, or one small tensor, would pass the first two limits.
MOST_GROWTH = {
    "Python objects": 100,
    "bytes in tensors": 16 * 1024,
    "bytes resident": 8 * MIB,
    "bytes on CUDA": 0,
    "threads": 0,
    "open files": 0,
}


def read():
    gc.collect()
    objects, process = gc.get_objects(), psutil.Process()
    # Subclasses, such as fake and streamed tensors, have no memory of their own.
    tensors = (each for each in objects if type(each) in (torch.Tensor, torch.nn.Parameter))
    storages = [tensor.untyped_storage() for tensor in tensors if tensor.is_cpu and tensor.layout == torch.strided]
    return {
        "Python objects": len(objects),
        "bytes in tensors": sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values()),
        "bytes resident": process.memory_info().rss,
        "bytes on CUDA": torch.cuda.memory_reserved() if torch.cuda.is_initialized() else 0,
        "threads": process.num_threads(),
        "open files": process.num_handles() if psutil.WINDOWS else process.num_fds(),
    }


def growth(first, last):
    """Of each gauge that grew by too much."""
    grown = {name: last[name] - first[name] for name in MOST_GROWTH}
    return {name: count for name, count in grown.items() if count > MOST_GROWTH[name]}

"""Host-to-device copies."""

import numpy as np
import torch
from torch import Tensor


def copy_to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """`array` as a tensor on `device`, without waiting for the device. On the CPU it shares the array's memory."""
    return torch.as_tensor(array).to(device, non_blocking=True)

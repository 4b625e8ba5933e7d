import os

import torch

# Triton reads this when it is imported, which registering K2-Horizon with transformers causes.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

import os

# Workers that each took every core would spend their time waiting for one another.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")

import torch

# Triton reads this when it is imported, which registering K2-Horizon with transformers causes.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

"""Running a transformers model in this process. These modules import torch, so import them late."""

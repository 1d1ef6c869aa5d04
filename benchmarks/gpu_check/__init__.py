"""The GPU check. Only `survey` and the stages import torch, each in a process of its own."""

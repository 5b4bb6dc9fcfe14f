"""What the mode needs of other packages: torchvision, transformers, Inductor, Triton and NCCL."""

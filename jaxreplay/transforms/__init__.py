"""Parameters, running statistics, normalizers, traces, optimizers and spaces."""

import importlib.util

# test_environment.py runs the others in the environment that has torch.
NEED_TORCH = ["test_derived.py", "test_on_gpu.py", "test_ops.py", "test_patch.py", "test_record_meta.py"]
collect_ignore = [] if importlib.util.find_spec("torch") else NEED_TORCH

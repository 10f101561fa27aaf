import importlib.util

# test_environment.py runs the others in the environment that has torch.
collect_ignore = (
    [] if importlib.util.find_spec("torch") else ["test_derived.py", "test_ops.py", "test_patch.py"]
)

"""Each test here runs in a process of its own: a driver's state, once made, lasts as long as its process."""

import inspect
import multiprocessing
from concurrent.futures import ProcessPoolExecutor


def pytest_pyfunc_call(pyfuncitem):
    test = pyfuncitem.obj
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}
    # The children fork from a server that has done the slow imports and has never loaded a driver.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pytest", "numpy", "cuda.bindings.driver"])
    with ProcessPoolExecutor(1, context) as child:
        child.submit(test, **arguments).result()
    return True

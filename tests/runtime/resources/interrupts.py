"""Ctrl-C at random moments."""

import random
import signal
import sys
import time

INTERRUPTS = 1000


def interrupt_repeatedly(call, check=lambda: None, count=INTERRUPTS):
    """Interrupts an endless loop of `call` with a real signal, and runs `check` after each time."""
    pressed, swallowed, rng = [], [], random.Random(0)

    def press(*_):
        pressed.append(True)
        raise KeyboardInterrupt

    call()
    started = time.process_time()
    for _ in range(10):
        call()
    span = (time.process_time() - started) / 3 + 20e-6

    before = signal.signal(signal.SIGALRM, press), sys.unraisablehook
    sys.unraisablehook = swallowed.append
    try:
        raised = 0
        for _ in range(count):
            pressed.clear()
            try:
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, span))
                while not pressed:
                    call()
            except KeyboardInterrupt:
                raised += 1
            check()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before[0])
        sys.unraisablehook = before[1]
    assert (raised, len(swallowed)) == (count, 0)

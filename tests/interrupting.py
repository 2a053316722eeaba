"""Ctrl-C at each moment at which Python can run a signal handler."""

import gc
import signal
import sys

OURS = "/blockmgr/"


def at_every_step(work, least=20):
    """Runs `work` again and again, and yields after each real SIGINT: as a function starts, or a call returns."""
    seen = set()
    while True:
        before = len(seen)

        def profile(frame, event, _, before=before):
            if event in ("call", "c_return") and len(seen) == before and OURS in frame.f_code.co_filename:
                step = frame.f_code, frame.f_lasti, frame.f_back.f_code
                if step not in seen and "/tests/" not in frame.f_code.co_filename:
                    seen.add(step)
                    signal.raise_signal(signal.SIGINT)

        interrupted = False
        gc.disable()  # Python drops what a finalizer raises.
        sys.setprofile(profile)
        try:
            work()
        except KeyboardInterrupt:
            interrupted = True
        finally:
            sys.setprofile(None)
            gc.enable()
        assert interrupted == (len(seen) > before), "the interrupt was swallowed"
        if not interrupted:
            assert len(seen) >= least
            return
        yield

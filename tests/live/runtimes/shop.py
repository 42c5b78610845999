"""One thread holds the interpreter's lock, and another has released it."""
import sys, threading, time, zlib

class Cart:
    def total(self, until):
        while time.monotonic() < until:
            for item in range(20000):
                pass

def größe(until):
    # The call goes through C and back.
    list(map(Cart().total, [until]))

def pack(until, data=bytes(range(256)) * 20000):
    while time.monotonic() < until:
        zlib.compress(data)

print(flush=True)
for line in sys.stdin:
    until = time.monotonic() + 1
    thread = threading.Thread(target=pack, args=[until])
    thread.start()
    größe(until)
    thread.join()
    print(flush=True)

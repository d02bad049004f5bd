"""Headless Chromium, driven over its DevTools pipe. It opens only local files."""

import json
import os
import shutil
import signal
import subprocess
from contextlib import contextmanager, suppress
from itertools import count

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --hide-scrollbars --remote-debugging-pipe"
)
_READY = """new Promise(done => {
    const check = () => location.protocol == "file:" && document.readyState == "complete"
        && document.getElementById("found")?.textContent != "Loading…" ? done() : setTimeout(check, 10);
    check();
    setTimeout(done, 60000);
})"""


class Tab:
    def __init__(self, process):
        self.process, self.numbers, self.session = process, count(1), {}
        self.unread, self.events = b"", []
        target = self.send("Target.createTarget", url="about:blank")
        self.session = self.send("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Network", "Log"):
            self.send(f"{domain}.enable")

    def _receive(self):
        while b"\0" not in self.unread:
            chunk = self.process.stdout.read1(1 << 20)
            assert chunk, "Chromium has gone"
            self.unread += chunk
        message, _, self.unread = self.unread.partition(b"\0")
        self.events.append(json.loads(message))
        return self.events[-1]

    def send(self, method, **params):
        request = {"id": next(self.numbers), "method": method, "params": params} | self.session
        self.process.stdin.write(json.dumps(request).encode() + b"\0")
        self.process.stdin.flush()
        while (reply := self._receive()).get("id") != request["id"]:
            pass
        assert "result" in reply, reply
        return reply["result"]

    def heard(self, method):
        """Since the page was opened."""
        return [event["params"] for event in self.events if event.get("method") == method]

    def open(self, path, width=1150, scheme="light"):
        self.send("Emulation.setDeviceMetricsOverride", width=width, height=800, deviceScaleFactor=1, mobile=False)
        self.send("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        self.events.clear()
        self.send("Page.navigate", url=path.as_uri())
        while not self.heard("Page.loadEventFired"):
            self._receive()
        self.evaluate(_READY)

    def evaluate(self, expression):
        reply = self.send("Runtime.evaluate", expression=expression, awaitPromise=True, returnByValue=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def search(self, text):
        """The cells of the token table's rows, after typing this."""
        self.evaluate('search.focus(); search.value = ""; search.dispatchEvent(new Event("input"))')
        self.send("Input.insertText", text=text)
        return self.evaluate("[...rows.children].map(row => [...row.children].map(cell => cell.textContent))")


@contextmanager
def chromium(profile):
    flags = [*_FLAGS.split(), f"--user-data-dir={profile}"] + ["--no-sandbox"] * (os.geteuid() == 0)
    # Chromium reads commands from descriptor 3, and answers on 4.
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", CHROMIUM, *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as process:
        try:
            yield Tab(process)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

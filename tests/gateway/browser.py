"""Headless Chromium, driven by its DevTools protocol over a pipe."""

import base64
import json
import os
import shutil
import signal
import subprocess
from contextlib import suppress
from itertools import count

import pytest

from tests.gateway.support import until

FLAGS = [
    "--headless",
    "--remote-debugging-pipe",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--hide-scrollbars",
    # Each of these would start another process for every page.
    "--disable-features=BackForwardCache,RenderDocument,SpareRendererForSitePerProcess",
    "--disable-site-isolation-trials",
]

# WCAG's ratio for each visible text. A canvas blends its colour over all the backgrounds behind it.
LOWEST_CONTRAST = """(() => {
  const canvas = document.createElement("canvas").getContext("2d", { willReadFrequently: true });
  const paint = (colour) => {
    canvas.fillStyle = colour;
    canvas.fillRect(0, 0, 1, 1);
    const linear = (v) => (v <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4);
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((v) => linear(v / 255));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const styles = (node) => (node ? [...styles(node.parentElement), getComputedStyle(node)] : []);
  const hasText = (node) => [...node.childNodes].some((child) => child.data?.trim());
  const shown = [...document.querySelectorAll("body *")].filter((n) => n.checkVisibility() && hasText(n));
  return Math.min(...shown.map((node) => {
    canvas.globalAlpha = 1;
    const behind = styles(node).map((style) => paint(style.backgroundColor)).at(-1);
    canvas.globalAlpha = styles(node).reduce((alpha, style) => alpha * style.opacity, 1);
    const text = paint(getComputedStyle(node).color);
    return Math.max(text / behind, behind / text);
  }));
})()"""

# The page's timers run only when a test moves their clock on.
MANUAL_TIMERS = """{
  const timers = new Map();
  let now = 0, lastId = 0;
  const add = (run, ms, every) => (timers.set(++lastId, { run, at: now + ms, every }), lastId);
  window.setTimeout = (run, ms) => add(run, ms);
  window.setInterval = (run, ms) => add(run, ms, ms);
  window.clearTimeout = (id) => timers.delete(id);
  window.advanceTimers = (ms) => {
    for (const end = now + ms; now < end; ) {
      now += 1;
      for (const [id, timer] of timers) {
        if (timer.at > now) continue;
        if (timer.every) timer.at += timer.every;
        else timers.delete(id);
        timer.run();
      }
    }
  };
}"""


class Browser:
    def __init__(self, profile):
        program = shutil.which("chromium") or shutil.which("google-chrome")
        if not (program and os.name == "posix"):
            pytest.skip("needs a real server: chromium is not installed")
        flags = [*FLAGS, f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)]
        # Chromium reads commands from descriptor 3, and answers on 4.
        self._process = subprocess.Popen(
            ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", program, *flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        self._ids, self._unread, self._tab, self.events = count(1), b"", {}, []
        target = self.send("Target.createTarget", url="about:blank")["targetId"]
        self._tab = self.send("Target.attachToTarget", targetId=target, flatten=True)
        for domain in ("Page", "Network", "Runtime", "Log"):
            self.send(f"{domain}.enable")
        self.send("Page.addScriptToEvaluateOnNewDocument", source=MANUAL_TIMERS)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._process, suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def send(self, method, **params):
        number = next(self._ids)
        command = {"id": number, "method": method, "params": params, **self._tab}
        self._process.stdin.write(json.dumps(command).encode() + b"\0")
        self._process.stdin.flush()
        while (message := self._receive()).get("id") != number:
            self.events.append(message)
        assert "error" not in message, message
        return message["result"]

    def _receive(self):
        while b"\0" not in self._unread:
            data = self._process.stdout.read1(1 << 20)
            assert data, "Chromium ended"
            self._unread += data
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)

    def open(self, url, width=1280, height=900, scheme="light", scale=1):
        """Loads the page anew, with no stored key."""
        self.evaluate("location.protocol === 'http:' && sessionStorage.clear()")
        self._navigate("about:blank")
        self.events.clear()
        screen = {"width": width, "height": height, "deviceScaleFactor": scale, "mobile": False}
        self.send("Emulation.setDeviceMetricsOverride", **screen)
        self.send("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        self._navigate(url)

    def _navigate(self, url):
        loader = self.send("Page.navigate", url=url)["loaderId"]
        while not any(each["frame"]["loaderId"] == loader for each in self.seen("Page.frameNavigated")):
            self.events.append(self._receive())

    def advance(self, seconds):
        self.evaluate(f"advanceTimers({seconds * 1000})")

    def evaluate(self, script):
        found = self.send("Runtime.evaluate", expression=script, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in found, found
        return found["result"].get("value")

    def text(self):
        return self.evaluate("document.body?.innerText ?? ''")

    def texts(self, selector):
        return self.evaluate(f"[...document.querySelectorAll({selector!r})].map(each => each.innerText)")

    def lowest_contrast(self):
        return self.evaluate(LOWEST_CONTRAST)

    def wait_for(self, words):
        """All the visible text, once it has these words."""
        return until(lambda: words in (text := self.text()) and text)

    def submit(self, text):
        """Types into the field that has the focus, and presses Enter."""
        self.send("Input.insertText", text=text)
        self.send("Input.dispatchKeyEvent", type="keyDown", key="Enter", windowsVirtualKeyCode=13, text="\r")

    def seen(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def screenshot(self):
        return base64.b64decode(self.send("Page.captureScreenshot")["data"])

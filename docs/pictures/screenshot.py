"""Makes `viewer.png`, the README's picture. It needs Playwright, and `chromium` on the PATH."""

import io
import re
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image
from playwright.sync_api import sync_playwright

import simledger


def screenshot(url):
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1100, "height": 640}, device_scale_factor=1.5)
        page.goto(url)
        return Image.open(io.BytesIO(page.screenshot()))


def main():
    with TemporaryDirectory() as store:
        run = simledger.record("skills", config={"generations": 6}, store=store, name="auction")
        adoption = run.seqs(simledger.EditAdopted.tag)[0]
        command = [sys.executable, "-m", "simledger", "view", "--port", "0", "--store", store]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as viewer:
            try:
                url = re.search(r"http://\S+", viewer.stdout.readline())[0]
                picture = screenshot(url.replace("?", f"runs/auction/events/{adoption}?"))
            finally:
                viewer.kill()
    few_colours = picture.convert("RGB").quantize(
        256, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE
    )
    few_colours.save(Path(__file__).with_name("viewer.png"), optimize=True)


if __name__ == "__main__":
    main()

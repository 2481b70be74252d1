// Every page works without this. It keeps live pages fresh and lets the slider scrub.

const PAUSE_MS = { live: 2000, waiting: 300 };
const regionsOf = (page) => [...page.querySelectorAll("[data-live]")];
// As the server sent them, so that a region is left alone, open details and all, until it changes.
const sent = new Map(regionsOf(document).map((region) => [region.id, region.innerHTML]));

async function fetchPage(url) {
  const response = await fetch(url);
  return new DOMParser().parseFromString(await response.text(), "text/html");
}

function update(page) {
  const regions = regionsOf(page);
  if (!regions.length || !regions.every((region) => sent.has(region.id))) return location.reload();
  for (const region of regions) {
    if (sent.get(region.id) === region.innerHTML) continue;
    sent.set(region.id, region.innerHTML);
    document.getElementById(region.id).replaceWith(region);
  }
}

async function keepFresh(mode) {
  while (mode) {
    await new Promise((wake) => setTimeout(wake, PAUSE_MS[mode]));
    const page = document.hidden ? null : await fetchPage(location.href).catch(() => null);
    if (!page) continue;
    mode = page.body.dataset.refresh;
    if (mode !== "waiting") update(page);
  }
}

// One request at a time, always for the slider's latest place.
function scrubWith(slider) {
  let busy = false;
  slider.addEventListener("input", async () => {
    if (busy) return;
    busy = true;
    try {
      for (let shown; shown !== slider.value; ) {
        shown = slider.value;
        const url = `?${new URLSearchParams(new FormData(slider.form))}`;
        const page = await fetchPage(url);
        if (shown === slider.value) history.replaceState(null, "", url);
        update(page);
      }
    } finally {
      busy = false;
    }
  });
}

function runOnCtrlEnter(box) {
  box.addEventListener("keydown", (key) => {
    if (key.key === "Enter" && (key.ctrlKey || key.metaKey)) box.form.requestSubmit();
  });
}

document.querySelectorAll(".slider [type=range]").forEach(scrubWith);
document.querySelectorAll(".console textarea").forEach(runOnCtrlEnter);
keepFresh(document.body.dataset.refresh);

// Live updates, dialogs and keys. The server renders every page; this only patches the one on screen.

const QUICKEST_POLL_MS = 1500;
const PATIENCE_MS = 30000;
const pulse = document.getElementById("pulse");
const live = document.getElementById("live");

function showPulse(state) {
  pulse.dataset.state = state;
  pulse.textContent = { live: "Live", frozen: "Frozen", offline: "Offline" }[state];
}

const keyOf = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;

// Changes `node` in place, so that focus, selection, scrolling and open rows survive.
function patch(node, fresh) {
  if (node.nodeType !== Node.ELEMENT_NODE) {
    if (node.nodeValue !== fresh.nodeValue) node.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of node.getAttributeNames()) {
    if (name !== "open" && !fresh.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  const unused = Map.groupBy(node.childNodes, keyOf);
  const children = [...fresh.childNodes].map((child) => {
    const kept = unused.get(keyOf(child))?.shift();
    if (kept) patch(kept, child);
    return kept ?? child;
  });
  for (const leftover of [...unused.values()].flat()) leftover.remove();
  // Moving an element takes its focus away, so it is the white space between elements that moves.
  let next = node.firstChild;
  for (const child of children) {
    if (child.nodeType === Node.ELEMENT_NODE && child.parentNode === node) {
      while (next !== child && next?.nodeType === Node.TEXT_NODE) next = next.nextSibling;
    }
    if (child === next) next = next.nextSibling;
    else node.insertBefore(child, next);
  }
}

async function refresh() {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(PATIENCE_MS) });
  if (!response.ok) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (pulse.dataset.state === "frozen") return;
  patch(live, page.getElementById("live"));
  showPulse("live");
}

async function poll() {
  const began = performance.now();
  if (!document.hidden && pulse.dataset.state !== "frozen") {
    await refresh().catch(() => pulse.dataset.state === "frozen" || showPulse("offline"));
  }
  // A page that is slow to make is asked for less often, so that watching never loads the host.
  setTimeout(poll, Math.min(PATIENCE_MS, Math.max(QUICKEST_POLL_MS, 10 * (performance.now() - began))));
}

function openDialog({ opens, signal, at }) {
  const dialog = document.getElementById(opens);
  const fields = dialog.querySelector("form").elements;
  if (signal && !fields.signal.value) fields.signal.value = signal;
  if (at) fields.at.value = at;
  dialog.showModal();
}

function moveFocus(step) {
  const rows = [...document.querySelectorAll("[data-row]")];
  rows[Math.max(0, rows.indexOf(document.activeElement) + step)]?.focus();
}

document.addEventListener("click", ({ target }) => {
  const button = target.closest("button");
  if (button === pulse) showPulse(pulse.dataset.state === "frozen" ? "live" : "frozen");
  else if (button?.dataset.opens) openDialog(button.dataset);
  else if (button?.hasAttribute("data-closes")) button.closest("dialog").close();
});

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.closest("input, textarea, dialog")) return;
  if (event.key === "/") document.getElementById("jump").focus();
  else if (event.key === "j") moveFocus(+1);
  else if (event.key === "k") moveFocus(-1);
  else return;
  event.preventDefault();
});

// A double click must not send a signal or make a fork twice.
let submitted = false;
document.addEventListener("submit", (event) => {
  if (event.target.method !== "post") return;
  if (submitted) event.preventDefault();
  submitted = true;
});
addEventListener("pageshow", () => (submitted = false));

// The notice of an action is shown once: a reload or a copied link leaves it out.
const address = new URL(location.href);
address.searchParams.delete("done");
history.replaceState(null, "", address);

document.querySelector("dialog[data-refused]")?.showModal();
if (!live.querySelector("[role=alert]")) {
  pulse.hidden = false;
  setTimeout(poll, QUICKEST_POLL_MS);
}

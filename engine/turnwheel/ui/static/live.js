// The server draws every page. This script fetches the page again and swaps in what changed.
const POLL_MS = 1000;
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const scrubber = document.getElementById("scrubber");
const trouble = document.getElementById("trouble");
const drawn = new Map(all("[data-live]").map((part) => [part.id, part.innerHTML]));

function setQuery(changes) {
  const url = new URL(location);
  for (const [name, value] of Object.entries(changes)) {
    if (value === null) url.searchParams.delete(name);
    else url.searchParams.set(name, value);
  }
  history.replaceState(null, "", url);
}

async function read(response) {
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (response.ok) return page;
  throw new Error((page.querySelector("[role=alert]") ?? page.body).textContent);
}

const explain = (error) => (error instanceof TypeError ? "The inspector cannot be reached." : error.message);

// A question never moves or changes under the pointer: new ones go last, and old ones stay, greyed.
function updateQuestions(page) {
  const fresh = new Map(all(".question", page).map((card) => [card.dataset.key, card]));
  for (const card of all(".question")) {
    const gone = !fresh.delete(card.dataset.key);
    card.classList.toggle("gone", gone);
    card.querySelector("fieldset")?.toggleAttribute("disabled", gone);
  }
  document.getElementById("questions")?.append(...fresh.values());
}

function update(page) {
  for (const part of all("[data-live]", page)) {
    if (drawn.get(part.id) === part.innerHTML) continue;
    drawn.set(part.id, part.innerHTML);
    document.getElementById(part.id).replaceWith(part);
  }
  updateQuestions(page);
  const { max, value } = page.getElementById("scrubber") ?? {};
  if (scrubber) Object.assign(scrubber, { max, value });
}

let busy = false;
async function refresh() {
  if (busy) return;
  busy = true;
  const asked = location.href;
  try {
    const page = await read(await fetch(asked));
    if (asked === location.href) update(page);
    trouble.hidden = true;
  } catch (error) {
    Object.assign(trouble, { hidden: false, textContent: `Not updating. ${explain(error)}` });
  }
  busy = false;
  if (asked !== location.href) refresh();
}

scrubber?.addEventListener("input", () => {
  setQuery({ seq: scrubber.value === scrubber.max ? null : scrubber.value, end: null });
  refresh();
});

document.addEventListener("keydown", (event) => {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  const taken = event.altKey || event.ctrlKey || event.metaKey || event.shiftKey;
  if (!scrubber || !step || taken || event.target.matches("input, textarea")) return;
  scrubber.stepUp(step);
  scrubber.dispatchEvent(new Event("input"));
});

// The second half of a double click could land on the next page's Approve.
document.addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.matches("[method=post] button")) event.preventDefault();
});

// A refusal is shown under its form, so that nothing typed is lost.
document.addEventListener("submit", async (event) => {
  const { target: form, submitter: button } = event;
  if (form.method !== "post") return;
  event.preventDefault();
  const body = new URLSearchParams(new FormData(form, button));
  button.disabled = true;
  try {
    const response = await fetch(form.getAttribute("action"), { method: "POST", body });
    await read(response);
    location.assign(response.url);
  } catch (error) {
    const card = form.closest(".question") ?? form;
    const note = card.querySelector("[role=alert]") ?? card.appendChild(document.createElement("p"));
    Object.assign(note, { role: "alert", className: "notice failed", textContent: explain(error) });
    button.disabled = false;
  }
});

setQuery({ token: null, done: null });
if (drawn.size) setInterval(() => document.hidden || refresh(), POLL_MS);

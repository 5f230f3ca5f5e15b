// The server draws every page. This script asks for it again, and sends its forms without leaving.
import { holdingStill, shownQuestions, showOutcome, updateCards } from "./cards.js";
import { all, dropDrafts, explain, morph, post, read, restoreDrafts, withQuery } from "./page.js";

const POLL_MS = 1000;
const [scrubber, pane, trouble] = ["scrubber", "pane", "trouble"].map((id) => document.getElementById(id));
const isFollowing = (href = location.href) => pane && !/[?&](seq|end)=/.test(href);
const showNewest = () => scrollBy(0, Math.max(pane.getBoundingClientRect().bottom + 16 - innerHeight, 0));
const showFound = () => document.querySelector(".found")?.scrollIntoView({ block: "start" });
let drawn = { href: location.href, etag: "" };

// Nothing changes between a press and its click. The scrubber is there to be dragged.
let released = Promise.resolve();
document.addEventListener("pointerdown", ({ target, button }) => {
  if (button !== 0 || target.matches("#scrubber, select")) return;
  released = new Promise((resolve) => {
    for (const type of ["pointerup", "pointercancel", "contextmenu"]) {
      document.addEventListener(type, () => setTimeout(resolve), { once: true });
    }
  });
});

function update(page) {
  const height = pane?.offsetHeight;
  const sawTheEnd = pane?.getBoundingClientRect().bottom <= innerHeight;
  holdingStill(() => {
    for (const part of all("[data-live]", page)) morph(document.getElementById(part.id), part);
    updateCards(page);
  });
  if (!scrubber) return;
  if (drawn.href !== location.href) showFound();
  const { max, value } = page.getElementById("scrubber");
  Object.assign(scrubber, { max, value });
  const isBusy = document.querySelector(".question:is(:not(.settled), :hover), aside :focus") || !getSelection().isCollapsed;
  const isBack = !isFollowing(drawn.href) && "active" in pane.dataset;
  const hasGrown = drawn.href === location.href && pane.offsetHeight > height;
  if (isFollowing() && !isBusy && (isBack || (hasGrown && sawTheEnd))) showNewest();
}

let isFetching = false;
async function refresh() {
  if (isFetching) return;
  isFetching = true;
  const href = location.href;
  const keep = href === drawn.href ? pane?.dataset.firstRow : null;
  try {
    const headers = { "If-None-Match": drawn.etag };
    const response = await fetch(withQuery({ keep, shown: shownQuestions() }), { headers });
    const page = response.status === 304 ? null : await read(response);
    await released;
    if (href === location.href) {
      if (page) update(page);
      drawn = { href, etag: response.headers.get("ETag") };
    }
    trouble.hidden = true;
  } catch (error) {
    Object.assign(trouble, { hidden: false, textContent: `Not updating. ${explain(error)}` });
  }
  isFetching = false;
  if (href !== location.href) refresh();
}

// A page that is slow to draw is asked for less often.
async function poll() {
  const began = performance.now();
  if (!document.hidden) await refresh();
  setTimeout(poll, Math.max(POLL_MS, 3 * (performance.now() - began)));
}

function go(url) {
  history.replaceState(null, "", url);
  refresh();
}

scrubber?.addEventListener("input", () => {
  go(withQuery({ seq: scrubber.value === scrubber.max ? null : scrubber.value, end: null, call: null, words: null }));
});

document.addEventListener("keydown", (event) => {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  const taken = event.altKey || event.ctrlKey || event.metaKey || event.shiftKey;
  if (!scrubber || !step || taken || event.target.matches("input, textarea, select")) return;
  scrubber.stepUp(step);
  scrubber.dispatchEvent(new Event("input"));
});

document.addEventListener("click", (event) => {
  // The second half of a double click could land on a button that has only just appeared.
  if (event.detail > 1 && event.target.matches("[method=post] button")) event.preventDefault();
  const link = event.target.closest(":is(#position, .tabs, #pane .pager) [href^='run?'], .interval[href]");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  history.pushState(null, "", link.href);
  refresh();
});
if (pane) addEventListener("popstate", refresh);

async function fetchWhole({ target }) {
  const whole = target.open && target.matches(".long > details") && target.querySelector(".whole:empty");
  if (!whole) return;
  const key = target.parentElement.dataset.content;
  try {
    const query = { whole: key, seq: pane?.dataset.seq, keep: pane?.dataset.firstRow };
    const page = await read(await fetch(withQuery(query)));
    if (target.parentElement.dataset.content !== key) return;
    whole.replaceChildren(...page.querySelector(`[data-content="${key}"] .whole`).childNodes);
  } catch (error) {
    target.open = false;
    Object.assign(trouble, { hidden: false, textContent: explain(error) });
  }
}
document.addEventListener("toggle", fetchWhole, true);

// A refusal is shown under its form, so that nothing typed is lost.
document.addEventListener("submit", async (event) => {
  const { target: form, submitter: button } = event;
  if (form.method !== "post") return;
  event.preventDefault();
  const card = form.closest(".question");
  const box = card ?? form;
  if (box.classList.contains("sending")) return;
  box.classList.add("sending");
  try {
    const { page, url } = await post(form.getAttribute("action"), form, button);
    dropDrafts(box);
    if (!card) return location.assign(url);
    card.classList.add("answered");
    holdingStill(() => showOutcome(card, page));
  } catch (error) {
    const note = box.querySelector("[role=alert]") ?? document.createElement("p");
    Object.assign(note, { role: "alert", className: "notice failed", textContent: explain(error) });
    holdingStill(() => box.append(note));
  } finally {
    box.classList.remove("sending");
  }
  drawn.etag = "";
  refresh();
});

history.replaceState(null, "", withQuery({ token: null }));
drawn.href = location.href;
if (isFollowing() && "active" in pane.dataset && !shownQuestions().length) showNewest();
showFound();
restoreDrafts(document);
if (document.querySelector("[data-live]")) setTimeout(poll, POLL_MS);

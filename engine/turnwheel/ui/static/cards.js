// A card keeps its place for as long as the page is open, whatever becomes of its question.
import { all, explain, morph, post, restoreDrafts } from "./page.js";

const PAUSE_AFTER_MOVING_MS = 1200;
const MOST_CARDS = 100; // An inbox that is left open does not grow without end.
const top = (card) => card.querySelector(".controls").getBoundingClientRect().top;
const unanswered = () => all(".question:not(.answered)");
const unfinished = () => all(".question:not(:has([data-final]))");

export const shownQuestions = () => unfinished().slice(0, 3 * MOST_CARDS).map((card) => card.dataset.address);

function settle(card, settled) {
  card.classList.toggle("settled", settled);
  card.querySelector("fieldset").disabled = settled;
}

export function showOutcome(card, page) {
  const outcome = page.querySelector(`[data-for="${card.dataset.key}"]`);
  if (!outcome) return;
  morph(card.querySelector(".outcome"), outcome);
  settle(card, true);
}

export function updateCards(page) {
  const fresh = new Map(all(".question", page).map((card) => [card.dataset.key, card]));
  for (const card of unfinished()) {
    if (card.classList.contains("sending")) continue;
    showOutcome(card, page);
    // A page that was drawn just before an answer still holds its question.
    const twin = !card.classList.contains("answered") && fresh.get(card.dataset.key);
    if (!twin) continue;
    settle(card, false);
    morph(card.querySelector(".about"), twin.querySelector(".about"));
  }
  for (const card of all(".question")) fresh.delete(card.dataset.key);
  for (const card of [...fresh.values()].slice(0, Math.max(MOST_CARDS - unfinished().length, 0))) {
    document.getElementById("questions").append(card);
    restoreDrafts(card);
  }
}

// An edit can be approved only once the page shows what it changes.
document.addEventListener("input", async ({ target: box }) => {
  if (!box.matches("textarea.edit")) return;
  const [preview, button] = all(".preview, button", box.form);
  button.disabled = true;
  if (box.isPreviewing) return;
  box.isPreviewing = true;
  for (let sent = null; sent !== box.value; ) {
    sent = box.value;
    try {
      morph(preview, (await post("preview", box.form)).page.querySelector(".preview"));
    } catch (error) {
      preview.textContent = explain(error);
    }
  }
  box.isPreviewing = button.disabled = false;
});

// A card grows when its user writes again. Scrolling then holds the one under the pointer still,
// and any card that has moved or is new takes no click for a moment.
export function holdingStill(change) {
  const before = new Map(all(".question").map((card) => [card, top(card)]));
  const hovered = document.querySelector(".question:hover");
  change();
  if (hovered) scrollBy(0, top(hovered) - before.get(hovered));
  for (const card of unanswered()) {
    if (Math.abs(top(card) - before.get(card)) < 2) continue;
    card.classList.add("moved");
    clearTimeout(card.timer);
    card.timer = setTimeout(() => card.classList.remove("moved"), PAUSE_AFTER_MOVING_MS);
  }
}

// Approve and Accept would ignore what is being typed, so they are off while a section is open.
new MutationObserver((records) => {
  for (const { target } of records) {
    const fieldset = target.closest("fieldset");
    for (const button of fieldset ? all(":scope > form button", fieldset) : []) {
      button.disabled = fieldset.querySelector("[open]") !== null;
    }
  }
}).observe(document.body, { subtree: true, attributeFilter: ["open"] });
